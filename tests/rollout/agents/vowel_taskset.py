"""A plugin for verifiers: a conversation of two turns, rewarded for its vowels.

The library's `null` harness installs packages and starts a process for each turn. This harness
makes the same request, with the same function, in the test's own process.
"""

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.core import chat

__all__ = ["InProcess", "TwoTurns", "VowelTaskset"]


class VowelTask(vf.Task):
    @vf.reward(weight=0.125)
    async def vowels(self, trace: vf.Trace) -> float:
        if self.data.name == "broken":
            raise ValueError("no gold")
        said = "".join(message.content or "" for message in trace.assistant_messages)
        return sum(map(said.lower().count, "aeiou"))

    @vf.metric
    async def index(self) -> float:
        return self.data.idx


class VowelTaskset(vf.Taskset[VowelTask]):
    def load(self):
        names = ["cats", "dogs", "broken"]
        return [VowelTask(vf.TaskData(name=name, prompt=None), self.config.task) for name in names]


class TwoTurns(vf.SingleAgentEnv):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            for question in (f"Sing of {task.data.name}.", "Again."):
                if (await interaction.turn(question)).terminated:
                    break


class InProcess(vf.Harness[vf.HarnessConfig]):
    SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await chat(client, ctx.model, list(map(message_to_wire, data.prompt)), [])
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
