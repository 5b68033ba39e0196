"""A whole tool episode with each chat template that TRL ships, against its own rendering.

The model recites that rendering and would run on to its end. Its only stop token is an EOS that
most templates never write, so each turn ends only if its end was learnt from the template.
"""

import json
import re
from importlib.metadata import distribution
from os.path import commonprefix
from pathlib import Path

import pytest
from support.chat_agents import Recording, ask, play
from support.reciting import marked_tokenizer, save_reciter
from support.tiny import configure, open_model

from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.envs.calculator import calculator
from glassloop.rollout.envs.loading import load_environments
from glassloop.rollout.envs.tools import ToolEnv
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.thinking import without_thinking
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Problem

pytestmark = pytest.mark.slow

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# Each `_training` copy only adds markers for TRL's loss mask, and stops rewriting earlier turns.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
TOOLS = ToolEnv(calculator).tools
CALL = {"name": "calculator", "arguments": {"expression": "5+7"}}
CALLS = [{"id": "call00000", "type": "function", "function": CALL}]
THINKING = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Is it 11?")
REPLY = {"role": "tool", "name": "calculator", "tool_call_id": "call00000", "content": "12"}
QUESTION, ANSWER = "What is five and seven?", "It is twelve."


def expected_episode(template):
    """The prompt and all that follows it, from the template alone."""
    tokenizer = marked_tokenizer(template)

    def render(messages, prompt=True):
        in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        for form in (messages, in_parts):
            try:
                text = tokenizer.apply_chat_template(
                    form, tools, add_generation_prompt=prompt, tokenize=False
                )
            except Exception:
                continue
            if QUESTION in text:
                return text
        return ""

    def continuation(prompt, messages, said, then):
        """A template may drop or add thinking once a turn is over. The model's own text stays."""
        renderings = [
            render([*messages, said | extra, *then], bool(then)) for extra in (THINKING, {})
        ]
        if whole := next((text for text in renderings if text.startswith(prompt)), None):
            return whole.removeprefix(prompt)
        anchor = messages[-1]["content"]
        opened, after = (text.rpartition(anchor)[2] for text in (prompt, renderings[1]))
        shared = re.sub(r"<[^<>]*$", "", commonprefix([opened, after]))  # noqa: RUF071
        rest = re.sub(r"^\s*(<think>)?\s*</think>", "", after.removeprefix(shared))
        return "Is it 11?</think>" * prompt.rstrip().endswith("<think>") + rest

    tools, asked = TOOLS, [{"role": "user", "content": QUESTION}]
    said = {"role": "assistant", "content": "", "tool_calls": CALLS}
    if "calculator" not in render(asked):
        call = '{"name": "the tool", "arguments": {"argument": "value"}}'
        tools, asked[0]["content"] = (
            None,
            (
                f"You can call these tools:\n{json.dumps(TOOLS[0])}\nTo call one, write:\n"
                f"<tool_call>{call}</tool_call>\n\n{QUESTION}"
            ),
        )
    if not tools or "5+7" not in render([*asked, said], False):
        said = {"role": "assistant", "content": f"<tool_call>{json.dumps(CALL)}</tool_call>"}
    reply = REPLY
    if "12" not in render([*asked, said, reply]).rpartition("5+7")[2]:
        reply = {"role": "user", "content": "<tool_response>\n12\n</tool_response>"}
    prompt, history = render(asked), [*asked, said, reply]
    answer = {"role": "assistant", "content": ANSWER}
    first = continuation(prompt, asked, said, [reply])
    return prompt + first + continuation(render(history), history, answer, [])


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_episode_equals_the_templates_own_rendering(name, tmp_path, cluster):
    template = (FOLDER / f"{name}.jinja").read_text()
    expected = expected_episode(template)
    config = configure(save_reciter(tmp_path, template, expected), "rollout.env=calculator")
    chat, problem = (
        ChatTokenizer(config.model, config.data),
        Problem("0", "", None, QUESTION, 12, {}),
    )
    engine = TransformersEngine(open_model(tmp_path), chat.tokenizer, cluster.device)
    sampling, envs = Sampling(300, 0.0, stop_ids=chat.stop_ids), load_environments(config, None)
    context = EpisodeContext(config, chat, envs, sampling, chat.context, 0)
    (group,) = Sampler(engine, context, None).sample(
        {"0": Prompt(problem, chat.opening(problem).ids)}, 1
    )

    (t,) = group.trajectories
    text = chat.decode([*group.prompt_of(t), *t.response_ids])
    assert text.removesuffix("<EOS>") == expected.removesuffix("<EOS>").rstrip()[: len(text)]
    assert (t.num_turns, t.finish_reason, t.exchange.errors) == (2, "stop", 0)
    # This template opens no turn after a reply, and yet renders one, so the model has to write it.
    header = "<|turn>model\n\n" if name == "diffusion_gemma" else ""
    assert without_thinking(t.last_turn).strip() == header + ANSWER
    assert "12" not in chat.decode(
        t.response_ids[t.loss_mask].tolist()
    )  # It did not write the reply.

    # An agent gets the call and the answer in OpenAI's form, and the model sees the same tokens.
    said = []

    def agent(row, endpoint):
        messages = endpoint.messages
        said.append(ask(endpoint, messages, tools=TOOLS))
        reply = {"role": "tool", "tool_call_id": said[0].tool_calls[0].id, "content": "12"}
        said.append(ask(endpoint, [*messages, said[0], reply], tools=TOOLS))
        ask(endpoint, [*messages, said[0], reply | {"content": "13"}], tools=TOOLS, max_tokens=1)
        edited = said[0].model_copy(update={"content": "Hm."})
        ask(endpoint, [*messages, edited, reply], tools=TOOLS, max_tokens=1)

    (own,) = play(engine, context, agent, [problem])[0].trajectories
    assert own.grade.error is None
    whole, branch, rewritten = own.exchange.segments
    assert [*whole.opening.ids, *own.response_ids[whole.span]] == [
        *group.prompt_of(t),
        *t.response_ids,
    ]
    (call,) = said[0].tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == tuple(CALL.values())
    assert not said[0].content and said[1].content.strip() == header + ANSWER
    assert ("Is it 11?" in t.response) == any(m.to_dict().get("reasoning_content") for m in said)
    assert text.startswith(chat.decode(branch.opening.ids).replace("13", "12"))
    assert "12" in chat.decode(rewritten.opening.ids).partition("5+7")[2]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss"])
def test_a_system_message_that_an_agent_appends_is_seen_or_warned_of(
    name, tmp_path, cluster, caplog
):
    config = configure(save_reciter(tmp_path, (FOLDER / f"{name}.jinja").read_text(), "a"))
    chat = ChatTokenizer(config.model, config.data)
    engine = Recording(TransformersEngine(open_model(tmp_path), chat.tokenizer, cluster.device))
    context = EpisodeContext(config, chat, None, Sampling(1, stop_ids=chat.stop_ids), 590, 0)

    def agent(row, endpoint):
        late = [{"role": "system", "content": "Hurry."}, {"role": "user", "content": "So?"}]
        ask(endpoint, [*endpoint.messages, ask(endpoint, endpoint.messages), *late])

    play(engine, context, agent, [Problem("0", "", None, "Hi.", 12, {})])
    is_seen = "Hurry." in chat.decode(engine.turns["0", 0][1][0].prompt_ids)
    assert is_seen == (name != "gptoss") != ("leaves that out" in caplog.text)
