"""From problems to ids, from ids to text, and the order of the rows."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.tiny import BOS, END, EOS, TEMPLATE, configure, make_tokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import Metaspace
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from glassloop import UserError
from glassloop.rollout import prompts
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.data.tasks import basics, basics_reward
from glassloop.rollout.order import DataOrder
from glassloop.rollout.prompts import Prompts
from glassloop.rollout.tokenizer import ChatTokenizer, open_tokenizer
from glassloop.rollout.turn import request_seed
from glassloop.trajectory import Problem

CHAT = [{"role": "user", "content": "Hi"}]


def open_chat(folder, *overrides):
    config = configure(folder, *overrides)
    return ChatTokenizer(config.model, config.data)


def encode(chat, problems, max_new_tokens=8, key="data.train"):
    return Prompts(chat, Problems(problems), max_new_tokens, key)


def problem(prompt, system=None):
    return Problem("0", "made", None, prompt, None, {}, system)


@pytest.mark.parametrize(
    ("settings", "has_template", "given_problem", "expected"),
    [
        ([], True, problem("Hi"), "<s>user: Hi\nassistant:"),
        ([], True, problem(CHAT, "Be kind"), "<s>system: Be kind\nuser: Hi\nassistant:"),
        (["data.template_args.mood=x"], True, problem(CHAT), "<s>user: Hi\nassistant:x"),
        (["data.chat_template=false"], True, problem("Hi"), "<s>Hi"),
        (["data.chat_template=false"], True, problem("<s>Hi"), "<s>Hi"),
        (["data.chat_template=false"], True, problem(CHAT), "<s>user: Hi\nassistant:"),
        ([], False, problem(CHAT, "Be kind"), "<s>Be kind\n\nHi"),
    ],
)
def test_a_prompt_has_exactly_one_bos(models, settings, has_template, given_problem, expected):
    chat = open_chat(models(), *settings)
    if not has_template:
        chat.tokenizer = make_tokenizer(template=None)
    ids = encode(chat, [given_problem])[0].ids.tolist()
    assert ids.count(BOS) == 1 and chat.decode(ids) == expected


def test_long_prompts_are_dropped_with_a_count(models, caplog):
    chat = open_chat(models(), "data={max_prompt_tokens: 4, chat_template: false}")
    kept = encode(chat, [problem("abc"), problem("abcd")])
    assert [prompt.problem.prompt for prompt in kept] == ["abc"]
    assert "Dropped 1 of 2 rows of data.train" in caplog.text
    with pytest.raises(UserError, match=r"Every prompt of data\.eval is over 4 tokens"):
        encode(chat, [problem("abcd")], key="data.eval")
    with pytest.raises(UserError, match="context of 512 tokens"):
        encode(chat, [problem("a")], 509)


TEXTS = st.text(st.sampled_from("ab é数\n"), min_size=1, max_size=30)
TALKS = st.lists(TEXTS, min_size=1, max_size=3).map(
    lambda texts: [{"role": "user", "content": text} for text in texts]
)


@given(
    st.lists(st.tuples(TEXTS | TALKS, st.none() | TEXTS), min_size=1, max_size=12),
    st.integers(24, 120),
    st.sampled_from([TEMPLATE, None, TEMPLATE.replace("m.content", "m.content * 3")]),
)
def test_a_large_set_keeps_the_rows_that_counting_each_would(models, rows, limit, template):
    chat = open_chat(models(), f"data.max_prompt_tokens={limit}")
    chat.tokenizer = make_tokenizer(template)
    problems = [problem("a"), problem("b" * 200), *(problem(*row) for row in rows)]
    fitting = [p for p in problems if len(chat.opening(p).ids) <= limit]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompts, "ALWAYS_COUNTED", 1)
        found = encode(chat, problems)
    assert [prompt.problem for prompt in found] == fitting
    assert max(len(prompt.ids) for prompt in found) <= found.longest <= limit


def test_the_response_loses_only_the_id_that_ended_it(models):
    chat = open_chat(models())
    assert chat.stop_ids == (EOS, END)
    assert chat.response_text([BOS, *chat.tokenizer.encode("a")[1:], END]) == "<s>a"


def test_offsets_cut_the_text_into_its_tokens(models):
    chat = open_chat(models())
    text, ids = "aé€b", [*chat.tokenizer.encode("aé€b")[1:], EOS]
    offsets = chat.text_offsets(ids).tolist()
    assert [text[a:b] for a, b in pairwise(offsets)] == ["a", "", "é", "", "", "€", "b"]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12))
@example(ids=[126, 259, 94])
def test_offsets_survive_broken_characters_and_unknown_ids(models, ids):
    chat = open_chat(models())
    ids = [*ids, *chat.tokenizer.encode("z")[1:]]
    assert chat.text_offsets(ids)[-1] == len(chat.decode(ids)) - 1


def test_offsets_where_the_first_space_is_dropped(models):
    core = Tokenizer(WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    core.decoder = Metaspace()
    chat = open_chat(models())
    chat.tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    assert chat.decode([0, 1, 2, 0]) == "one twos one"
    assert chat.text_offsets([0, 1, 2, 0]).tolist() == [0, 3, 7, 8]


@given(st.integers(1, 12), st.integers(1, 30), st.integers(0, 99))
def test_each_epoch_holds_every_row_once_from_any_position(size, batch, seed):
    order = DataOrder(size, True, seed)
    rows = [row for _ in range(3 * size) for row in order.take(batch)]
    assert all(sorted(rows[i : i + size]) == list(range(size)) for i in range(0, len(rows), size))
    assert order.epoch == 3 * batch - 1
    resumed = DataOrder(size, True, seed)
    resumed.position = batch
    assert resumed.take(batch) == rows[batch : 2 * batch]


def test_shuffling_differs_by_seed_and_epoch():
    first, other = DataOrder(50, True, 0).take(100), DataOrder(50, True, 1).take(100)
    assert first[:50] != first[50:] and first != other
    assert DataOrder(3, False, 0).take(4) == [0, 1, 2, 0]


def test_no_two_requests_share_a_seed():
    cases = [
        (s, f"{step}-{g}", r)
        for s in range(3)
        for step in range(12)
        for g in range(12)
        for r in range(12)
    ]
    assert len({request_seed(seed, "/".join(map(str, name))) for seed, *name in cases}) == len(
        cases
    )


def test_held_out_prompts_never_occur_in_training():
    train, held_out = ({row["prompt"] for row in basics(split)} for split in (False, True))
    assert (len(train), len(held_out)) == (372, 60) and not train & held_out


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("Cat.", "cat", 1),
        ("cat, rain", "cat", 0),
        ("category", "cat", 0),
        ("After 7 is 8", "8", 1),
        ("8, 9", "8", 0),
    ],
)
def test_the_built_in_task_rewards_one_answer(response, answer, reward):
    assert basics_reward(response, answer, {})["reward"] == reward


OWN_CONFIG = {"auto_map": {"AutoConfig": "own.Config"}}
OWN_TOKENIZER = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


@pytest.mark.parametrize(
    ("config", "tokenizer", "trust", "message"),
    [
        ({"model_type": "own"} | OWN_CONFIG, {}, False, "set model.trust_remote_code=true"),
        ({"model_type": "bloom"}, OWN_TOKENIZER, False, "set model.trust_remote_code=true"),
        ({"model_type": "own"} | OWN_CONFIG, {}, True, "Cannot open the model"),
        ({"model_type": "bloom"} | OWN_CONFIG, {}, False, "Cannot open the model"),
        ({"model_type": "trust_remote_code"}, {}, False, "Cannot open the model"),
    ],
)
def test_trust_is_asked_for_only_where_it_would_help(tmp_path, config, tokenizer, trust, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=message):
        open_tokenizer(str(tmp_path), trust, "model.name")
