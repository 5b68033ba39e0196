"""The task of the recipe `grpo_retry`, as an agent that uses the official OpenAI client.

glassloop train quickstart rollout.agent=examples/retry_agent.py:agent
"""

from openai import AsyncOpenAI

from glassloop.rollout.data.tasks import basics_reward


async def agent(row, endpoint):
    messages = endpoint.messages
    question = messages[-1]["content"]
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for worth in (1.0, 0.5):
            answer = await client.chat.completions.create(model=endpoint.model, messages=messages)
            said = answer.choices[0].message
            grade = basics_reward(said.content, row["answer"], row)
            if grade["reward"]:
                return grade | {"reward": worth, "first_try": worth == 1}
            messages += [said, {"role": "user", "content": f"Wrong. {question}"}]
    return grade | {"first_try": False}
