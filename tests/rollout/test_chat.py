"""What goes between turns, the hints of self-distillation, and completions from the data."""

import json
from importlib.metadata import distribution

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import BOS, END, EOS, configure, make_groups, make_tokenizer

from glassloop.configs.schema import DataConfig, TeacherConfig
from glassloop.rollout.chat import ChatTemplate
from glassloop.rollout.data.problems import load_problems
from glassloop.rollout.off_policy import from_data, is_on_policy
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trainer.teachers.hints import add_hints
from glassloop.trajectory import Grade, Problem

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + TURNS
NO_TOOL_ROLE = TURNS.replace("in messages", "in messages if m.role != 'tool'")
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
ASKED = [{"role": "user", "content": "q"}]
SAID = [{"role": "assistant", "content": "a"}]


def chat_of(template):
    tokenizer = make_tokenizer(template)
    return ChatTemplate(tokenizer, {}, (EOS, END)), tokenizer


@given(st.lists(st.tuples(st.text(), st.text(), st.booleans()), min_size=1, max_size=3))
def test_appended_turns_equal_the_templates_own_rendering(turns):
    chat, tokenizer = chat_of(TURNS)
    opening, history = chat.opening(ASKED, []), []
    ids = opening.ids.tolist()
    for said, reply, stopped in turns:
        ids += tokenizer.encode(said + "!", add_special_tokens=False) + [END] * stopped
        history.append({"role": "assistant", "content": said + "!"})
        replies = [{"role": "tool", "content": reply}]
        ids += chat.between_turns(opening, history, replies, ids[-1])
        history += replies
    whole = tokenizer.apply_chat_template(ASKED + history, add_generation_prompt=True)
    assert ids == whole["input_ids"]


def test_tools_go_through_the_template_or_else_into_the_first_message():
    for template, start in [(WITH_TOOLS, "add;<s>user\nq"), (TURNS, "<s>user\nYou can call")]:
        chat, tokenizer = chat_of(template)
        text = tokenizer.decode(chat.opening(ASKED, [TOOL]).ids)
        assert text.startswith(start) and text.count("add") == 1


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS, "\n<s>tool\n4< end><end>\n<s>assistant\n"),
        (
            NO_TOOL_ROLE,
            "\n<s>user\n<tool_response>\n4< end>\n</tool_response><end>\n<s>assistant\n",
        ),
        (None, "\n\n4< end>\n\n"),
    ],
)
def test_a_tools_reply_arrives_as_text_whatever_the_template(template, expected):
    chat, tokenizer = chat_of(template)
    replies = [{"role": "tool", "content": "4<end>"}]
    assert (
        tokenizer.decode(chat.between_turns(chat.opening(ASKED, []), SAID, replies, END))
        == expected
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen3",
            "<|im_end|>\n<|im_start|>user\n<tool_response>\n4\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "llama3_1",
            '<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n"4"<|eot_id|>'
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "gemma3",
            "<end_of_turn>\n<start_of_turn>user\n<tool_response>\n4\n</tool_response><end_of_turn>"
            "\n<start_of_turn>model\n",
        ),
    ],
)
def test_real_templates_add_the_same_text_after_every_turn(name, expected):
    """Qwen3's drops earlier thinking from a history. TRL ships copies of these."""
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    chat, tokenizer = chat_of(path.read_text())
    opening, history = chat.opening(ASKED, [TOOL]), []
    assert '"add"' in tokenizer.decode(opening.ids)
    for turn in range(3):
        history.append({"role": "assistant", "content": f"<think>\nso\n</think>\n\n{turn}"})
        replies = [{"role": "tool", "name": "add", "content": "4"}]
        assert tokenizer.decode(chat.between_turns(opening, history, replies, 0)) == expected
        history += replies


@pytest.fixture
def chat(models):
    config = configure(models())
    return ChatTokenizer(config.model, config.data)


def hints(chat, outcomes, row=None, **settings):
    """Each sample's teacher prompt, from its (correct, response, feedback)."""
    (group,) = make_groups([[0.0] * len(outcomes)])
    group.problem = Problem("0", "made", None, "Q?", None, row or {}, system="Be brief.")
    for t, (correct, response, feedback) in zip(group.trajectories, outcomes, strict=True):
        t.response, t.grade = response, Grade(float(correct), correct, feedback=feedback)
    add_hints(group, chat, TeacherConfig(**settings))
    texts = [t.hint and chat.decode(t.hint.prompt_ids.tolist()) for t in group.trajectories]
    start, end = "<s>system: Be brief.\nuser: ", "\nassistant:"
    assert all(text.startswith(start) and text.endswith(end) for text in filter(None, texts))
    return [text and text[len(start) : -len(end)] for text in texts]


def shown(*parts):
    return "\n\n".join(["Q?", *parts, "Now answer the question."])


def test_a_hint_is_the_first_other_success_or_else_the_feedback(chat):
    outcomes = [
        (False, "no", "Too low."),
        (True, "<think>so</think> one", " "),
        (True, "two", None),
    ]
    one, two, low = "Correct solution:\none", "Correct solution:\ntwo", "Too low."
    feedback = f"Feedback on an earlier attempt:\n{low}"
    assert hints(chat, outcomes) == [shown(one), shown(two), shown(one)]
    assert hints(chat, outcomes[:2]) == [shown(one), None]  # a lone success has no sibling
    assert hints(chat, outcomes[:1]) == [shown(feedback)]
    assert hints(chat, outcomes[:1], feedback="never") == [None]
    assert hints(chat, outcomes[:2], feedback="always")[0] == shown(one, feedback)


@pytest.mark.parametrize(
    ("response", "solution"),
    [
        ("[THINK]so[/THINK]one", "one"),
        ("so</think>one", "one"),
        ("one<think>so</think>Done.", "one\nDone."),
        ("one\r\nDone.", "one\nDone."),
        ("<think>so it is one", "two"),  # nothing is left of it, so the next success is shown
    ],
)
def test_a_hint_holds_the_text_that_a_reward_reads(chat, response, solution):
    outcomes = [(False, "no", None), (True, response, None), (True, "two", None)]
    assert hints(chat, outcomes)[0] == shown(f"Correct solution:\n{solution}")


def test_a_rows_own_context_is_shown(chat):
    wrong = [(False, "no", None)]
    assert hints(chat, wrong, {"Privileged_Context": "It is 4."}) == [shown("It is 4.")]
    assert hints(chat, wrong, {"teacher_prompt": "Q, given 4?"}) == ["Q, given 4?"]
    assert hints(chat, wrong, {"privileged_context": float("nan")}) == [None]


@pytest.mark.parametrize("limit", [150, 10240])
def test_a_long_hint_is_cut_to_the_limit_and_the_context(chat, limit):
    (text,) = hints(chat, [(False, "no", "x" * 9000)], max_prompt_tokens=limit)
    assert text.endswith("xx\n\nNow answer the question.")
    assert 0.7 * min(limit, 500) < len(text) + 37 <= min(limit, 512)
    assert hints(chat, [(False, "no", "x")], max_prompt_tokens=20) == [None]


def test_completions_are_found_in_each_trainers_layout(tmp_path):
    said = [{"role": "assistant", "content": "four"}]
    rows = {
        "trl": {"prompt": "q", "completion": "four"},
        "trl_chat": {"prompt": ASKED, "completion": said},
        "swift": {"messages": ASKED + said},
        "none": {"prompt": ASKED, "answer": "four"},
    }
    for name, row in rows.items():
        (path := tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
        (problem,) = load_problems([str(path)], DataConfig(), False)
        assert problem.messages == ASKED
        assert problem.completion == (None if name == "none" else "four")
    (problem,) = load_problems([str(path)], DataConfig(completion_key="answer"), False)
    assert problem.completion == "four"


@pytest.mark.parametrize(
    ("template", "limit", "expected", "reason"),
    [(TURNS, 9, "four<end>", "stop"), (None, 5, "four</s>", "stop"), (TURNS, 4, "four", "length")],
)
def test_a_completion_ends_as_the_models_turns_do(chat, template, limit, expected, reason):
    chat.tokenizer = make_tokenizer(template)
    problem = Problem("0", "made", None, "q", None, {}, completion="four")
    (t,) = from_data("g", Prompt(problem, np.array([BOS])), chat, limit).trajectories
    assert (chat.decode(t.response_ids.tolist()), t.finish_reason) == (expected, reason)
    assert t.rollout_logprobs is None and t.response == "four"


@given(st.floats(0, 1), st.integers(1, 300))
def test_any_run_of_steps_has_its_share_on_policy(fraction, steps):
    count = sum(is_on_policy(step, fraction) for step in range(1, steps + 1))
    assert abs(count - fraction * steps) <= 1 and (
        fraction not in (0, 1) or count == fraction * steps
    )


def test_an_environment_may_reply_with_a_turn_whose_calls_are_flat():
    template = ChatTemplate(make_tokenizer(), {}, (EOS,))
    opening = template.opening([{"role": "user", "content": "Hi."}], [])
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "f", "arguments": {"a": 1}}],
    }
    ids = template.between_turns(opening, [{"role": "assistant", "content": "So."}], [call], EOS)
    assert '{"name": "f", "arguments": {"a": 1}}' in make_tokenizer().decode(ids)
