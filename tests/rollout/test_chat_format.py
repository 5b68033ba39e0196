"""What is learnt from a chat template: thinking, the end of a turn, and how calls are written."""

import json
import pickle
import time
from importlib.metadata import distribution

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reciting import marked_tokenizer, save_reciter
from support.runs import read_samples

from glassloop import UserError, evaluate, load_config, train
from glassloop.rollout.chat import ChatTemplate
from glassloop.rollout.envs.tool_calls import parse_calls
from glassloop.rollout.thinking import without_thinking

TURNS = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
OPENS_THINKING = TURNS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
WITH_TOOLS = "{{ mood }}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + TURNS
PROMPT = "<|open|>user\n5+7?<|close|>\n<|open|>assistant\n"
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "5+7"}}</tool_call>'
ASKED = [{"role": "user", "content": "q"}]


def shipped(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def writing_calls_as(call):
    loop = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return WITH_TOOLS.replace("{{ m.content }}", "{{ m.content }}" + loop)


def chat_of(template, **args):
    tokenizer = marked_tokenizer(template)
    return ChatTemplate(tokenizer, args, (tokenizer.eos_token_id,)), tokenizer


@pytest.fixture
def config(tmp_path, cluster):
    """A run on one row, with a model that recites the text."""

    def make(template, text, *overrides, stops=(), eos="<|close|>"):
        save_reciter(tmp_path / "model", template, text, stops, eos)
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "5+7?", "answer": "12"}))
        settings = [f"model.name={tmp_path / 'model'}", f"data.eval={tmp_path / 'rows.jsonl'}"]
        settings += ["rollout={engine: transformers, max_new_tokens: 100, max_turns: 2}"]
        settings += ["reward={name: exact, workers: 1}", "metrics.report=false"]
        return load_config(
            None, [*settings, f"run={{wandb: 'off', dir: {tmp_path / 'run'}}}", *overrides]
        )

    return make


def validated(config):
    (sample,) = read_samples(evaluate(config), 0, "eval_trajectories")
    return sample


@pytest.mark.slow
@pytest.mark.parametrize(("said", "score"), [("Is it 12", 0), ("Is it 11?</think>12", 1)])
def test_thinking_that_the_prompt_opens_is_no_answer(config, said, score):
    sample = validated(config(OPENS_THINKING, f"{PROMPT}<think>\n{said}"))
    assert (sample["response"], sample["score"]) == (said, score)


@pytest.mark.slow
def test_a_base_model_stops_at_the_end_of_its_turn(config):
    sample = validated(config(TURNS, f"{PROMPT}12<|close|>\nNext: 2", eos="<EOS>"))
    assert (sample["response"], sample["score"], sample["finish_reason"]) == ("12", 1, "stop")


@pytest.mark.slow
def test_a_turn_that_ends_on_another_stop_token_is_not_closed_again(config):
    rest = f"{CALL}<|pause|>\n<|open|>tool\n12<|close|>\n<|open|>assistant\n12"
    text = f"calculator;{PROMPT}{rest}"
    sample = validated(config(WITH_TOOLS, text, "rollout.env=calculator", stops=["<|pause|>"]))
    assert (sample["response"], sample["score"]) == (rest, 1)


@pytest.mark.slow
def test_calls_that_cannot_be_read_are_refused_before_a_model_loads(config, tmp_path):
    template = writing_calls_as("Use {{ f.name }} on {{ f.arguments.values() | join(' and ') }}")
    with pytest.raises(UserError, match="writes a tool call as 'Use tool on text and 7"):
        evaluate(config(template, PROMPT, "rollout.env=calculator"))
    assert not (tmp_path / "run").exists()
    assert validated(config(template, f"{PROMPT}12"))["score"] == 1  # It needs no calls.


@pytest.mark.slow
def test_a_resumed_run_keeps_its_first_date(config, tmp_path, monkeypatch):
    template = "{{ strftime_now('%Y-%m-%d') }}" + TURNS
    settings = [f"data={{train: {tmp_path / 'rows.jsonl'}, eval: null}}", "run.resume=true"]
    settings += ["rollout={prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 2}"]
    dates = []
    try:
        for step, zone in enumerate(["WEST+12", "EAST-14"], 1):  # They never share a date.
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            dates.append(time.strftime("%Y-%m-%d"))
            run = train(config(template, PROMPT, *settings, f"train.steps={step}"))
    finally:
        monkeypatch.undo()
        time.tzset()
    assert dates[0] != dates[1]
    assert [read_samples(run, step)[0]["prompt"] for step in (1, 2)] == [dates[0] + PROMPT] * 2


def test_a_reply_that_needs_an_id_is_a_tools_turn():
    check = "{% if m.role == 'tool' and not m.tool_call_id %}{{ raise_exception('id') }}{% endif %}"
    chat, tokenizer = chat_of(WITH_TOOLS.replace("<|open|>{{", check + "<|open|>{{"))
    history, replies = [{"role": "assistant", "content": CALL}], [{"role": "tool", "content": "12"}]
    ids = chat.between_turns(chat.opening(ASKED, []), history, replies, tokenizer.eos_token_id)
    assert tokenizer.decode(ids) == "\n<|open|>tool\n12<|close|>\n<|open|>assistant\n"


@pytest.mark.parametrize(
    ("name", "stop", "role", "expected"),
    [
        ("gptoss", "<|return|>", "user", "<|start|>user<|message|>x<|end|><|start|>assistant"),
        ("gptoss", "a", "user", "<|end|><|start|>user<|message|>x<|end|><|start|>assistant"),
        ("glm5", "<|user|>", "user", "x<|assistant|><think>"),
        # GLM has no end-of-turn token, so the mark of the next message must not be taken for one.
        ("glm5", "<EOS>", "user", "<|user|>x<|assistant|><think>"),
        (
            "glm5",
            "a",
            "tool",
            "<|observation|><tool_response>x</tool_response><|assistant|><think>",
        ),
        ("mistral_medium_3_5", "a", "tool", "<EOS>[TOOL_RESULTS]x[/TOOL_RESULTS]"),
    ],
)
def test_every_turn_is_closed_exactly_once(name, stop, role, expected):
    chat, tokenizer = chat_of(shipped(name))
    opening, history = chat.opening(ASKED, []), []
    for _ in range(3):
        history.append({"role": "assistant", "content": "<|channel|>analysis<|message|>a"})
        replies = [{"role": role, "name": "f", "content": "x"}]
        ids = chat.between_turns(opening, history, replies, tokenizer.convert_tokens_to_ids(stop))
        assert tokenizer.decode(ids) == expected
        history += replies


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_think", "deepseek_r1_distill", "gptoss", "mistral_medium_3_5", "gemma4_v5",
        "inkling", "muse_spark", "glm5", "laguna_v4", "made_up",
    ],
)  # fmt: skip
def test_thinking_that_is_cut_off_anywhere_gives_no_answer(name):
    made_up = "{% if m.reasoning %}<|muse|>{{ m.reasoning }}<|done|>{% endif %}{{ m.content }}"
    template = TURNS.replace("{{ m.content }}", made_up) if name == "made_up" else shipped(name)
    chat, tokenizer = chat_of(template)
    thinking = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "It is 11.")
    said = {"role": "assistant", "content": "12"} | thinking
    prompt = chat.opening(ASKED, []).ids.tolist()
    whole = tokenizer.apply_chat_template([*ASKED, said])["input_ids"][len(prompt) :]
    if name == "deepseek_r1_distill":  # Its template never shows thinking in a history.
        whole = tokenizer.encode("It is 11.\n</think>\n\n12<EOS>")
    ids = whole[
        : min(i for i, token in enumerate([*whole, *chat.stop_ids]) if token in chat.stop_ids)
    ]

    def answer(ids):  # Reward workers get the text by pickle.
        return without_thinking(
            pickle.loads(pickle.dumps(chat.turn_text(tokenizer.decode(ids), prompt)))
        )

    assert "It is 11." in tokenizer.decode(ids) and answer(ids).strip() == "12"
    assert not any("11" in answer(ids[:end]) for end in range(len(ids)))


def test_a_mention_of_thinking_in_the_question_opens_nothing():
    chat, _ = chat_of(TURNS)
    prompt = chat.opening([{"role": "user", "content": "Begin with <think>"}], []).ids.tolist()
    assert without_thinking(chat.turn_text("12", prompt)) == "12"


def test_a_rows_own_arguments_and_prefill_reach_the_prompt():
    chat, tokenizer = chat_of("{{ mood }}" + OPENS_THINKING, mood="glum")
    opening = chat.opening(ASKED, [], args={"mood": "calm"}, prefill="<think>\nWell, " + "so " * 30)
    text = tokenizer.decode(opening.ids)
    assert text.startswith("calm<|open|>") and text.endswith(
        "assistant\n<think>\nWell, " + "so " * 30
    )
    for said, answer in [("12", ""), ("</think>12", "\n12")]:
        assert (
            without_thinking(chat.turn_text(said, opening.ids.tolist(), opening.prefill)) == answer
        )


def test_a_template_that_takes_only_parts_gets_the_question():
    chat, tokenizer = chat_of(shipped("smolvlm"))
    assert "User: q<end_of_utterance>" in tokenizer.decode(chat.opening(ASKED, []).ids)


EACH = "{% for k, v in f.arguments.items() %}"
UNKNOWN_SYNTAXES = [
    "<use>{{ f.name }}" + EACH + "<k>{{ k }}</k><v>{{ v }}</v>{% endfor %}",
    '<run tool="{{ f.name }}">' + EACH + '<in id="{{ k }}">{{ v }}</in>{% endfor %}',
    "[RUN]{{ f.name }}[WITH]{{ f.arguments | tojson }}",
    "<|act|>{{ f | tojson }}<|acted|>",
]


@pytest.mark.parametrize(
    "template",
    [
        *map(writing_calls_as, UNKNOWN_SYNTAXES),
        *map(shipped, ["gemma4", "deepseekv4_1_flash", "muse_spark", "olmo3_instruct", "inkling"]),
    ],
    ids=range(9),
)
def test_any_call_that_a_template_writes_is_read_back(template):
    chat, tokenizer = chat_of(template)
    chat.require_readable_calls()
    words = st.text("ab1 (),:={}\"'é", min_size=1).filter(lambda text: text == text.strip())
    arguments = st.dictionaries(st.sampled_from(["code", "max_n", "q"]), words)

    @given(
        st.lists(
            st.tuples(st.sampled_from(["add", "web_search"]), arguments), min_size=1, max_size=2
        )
    )
    def check(calls):
        given = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
        said = {"role": "assistant", "content": "", "tool_calls": given}
        text = tokenizer.apply_chat_template([*ASKED, said], tokenize=False).rpartition("user")[2]
        assert [call[:2] for call in parse_calls(chat.turn_text(text, [0]))] == calls

    check()
