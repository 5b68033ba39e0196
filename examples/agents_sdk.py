"""An agent of the OpenAI Agents SDK, with a tool. It earns 1 if it ends with the row's answer.

glassloop train quickstart rollout.agent=examples/agents_sdk.py:solve rollout.max_new_tokens=48
"""

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)  # Otherwise the SDK uploads each run to OpenAI.


@agents.function_tool
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


async def solve(row: dict, endpoint) -> float:
    # A request may wait through an update, so it has no time limit.
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, timeout=None)
    model = agents.OpenAIChatCompletionsModel(endpoint.model, client)
    agent = agents.Agent(name="solver", model=model, tools=[add])
    try:
        async with client:
            result = await agents.Runner.run(agent, endpoint.messages)
    except (agents.ModelBehaviorError, agents.MaxTurnsExceeded):  # These are the model's faults.
        return 0.0
    words = [word.strip(".,!?").lower() for word in result.final_output.split()]
    return float(words[-1:] == [str(row["answer"]).lower()])
