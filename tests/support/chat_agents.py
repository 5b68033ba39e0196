"""Agents that use the official client, and a way to play them without a trainer."""

from dataclasses import replace

from openai import OpenAI

from glassloop.rollout.agents.run import AgentRun
from glassloop.rollout.envs.loading import Environments
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.tokenizer import Prompt

BUSY = f"rollout={{agent: '{__file__}:busy', max_turns: 5}}"
_CLIENT = OpenAI(api_key="unset", base_url="http://127.0.0.1:1", max_retries=0)


def client(endpoint, **options):
    return _CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)


def create(endpoint, messages, **settings):
    chat = client(endpoint).chat.completions
    return chat.create(**{"model": endpoint.model, "messages": messages} | settings)


def ask(endpoint, messages, **settings):
    return create(endpoint, messages, **settings).choices[0].message


def user(text):
    return {"role": "user", "content": text}


def busy(row, endpoint):
    """Odd rows take turns 0 and 2 in one segment, and begin others at turns 1, 3 and 4."""
    first = [*endpoint.messages, ask(endpoint, endpoint.messages)]
    if not ord(row["prompt"].rstrip("?")[-1]) % 2:
        return score(ask(endpoint, [*first, user("More.")]))
    helped = ask(endpoint, [user("Help.")], max_tokens=5)
    ask(endpoint, [*first, user(f"It says {len(helped.content)}.")])
    ask(endpoint, [*first, user("Try another way.")])
    return score(
        ask(endpoint, [user("In short."), {"role": "assistant", "content": "A."}, user("So?")])
    )


def score(message):
    return {"reward": sum(message.content.encode()) % 3 / 2, "feedback": "Try harder."}


def play(engine, context, agent, problems, count=1, timeout_s=30, grader=None):
    rollout = context.config.rollout.model_copy(update={"env": None, "agent": "own:agent"})
    config = context.config.model_copy(update={"rollout": rollout})
    envs = Environments(lambda problem: AgentRun(agent, problem, config.model.name), timeout_s)
    prompts = {p.instance_id: Prompt(p, context.chat.opening(p).ids) for p in problems}
    return Sampler(engine, replace(context, config=config, envs=envs), grader).sample(
        prompts, count
    )


class Recording:
    """An engine that keeps what it was really asked and what it answered, by episode."""

    def __init__(self, engine):
        self._engine, self._requests, self.turns = engine, {}, {}

    def submit(self, request):
        self._requests[request.id] = request
        self._engine.submit(request)

    def poll(self):
        completions = self._engine.poll()
        for completion in completions:
            group_id, repetition, _ = completion.id.split("/")
            turn = self._requests[completion.id], completion
            self.turns.setdefault((group_id, int(repetition)), []).append(turn)
        return completions
