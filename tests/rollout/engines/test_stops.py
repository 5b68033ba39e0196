"""Stop texts are found at the token that completes them, as decoding everything would find."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from glassloop.rollout.engines.stops import StopTexts

WORDS = [
    "</answer>",
    "answer",
    "Q:",
    "\n",
    "\n\n",
    " ",
    " the",
    "é",
    "答案",
    "。",
    "!",
    "<",
    "<end>",
]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map("".join)


@pytest.fixture(scope="module", params=[ByteLevelBPETokenizer, SentencePieceBPETokenizer])
def tokenizer(request):
    """The first splits characters into bytes, and the second drops a text's first space."""
    core, corpus = request.param(), [a + b for a in WORDS for b in WORDS]
    size = 275 if request.param is ByteLevelBPETokenizer else 50
    core.train_from_iterator(corpus, size, show_progress=False, special_tokens=["<end>", "<unk>"])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@given(texts, st.lists(st.tuples(st.integers(0, 99), st.integers(1, 9)), min_size=1, max_size=3))
def test_a_stop_is_found_where_plain_decoding_first_shows_it(tokenizer, text, spans):
    stops = [text[start % len(text) :][:size] for start, size in spans]
    ids, finder = tokenizer.encode(text), StopTexts(stops, tokenizer)
    ends = range(1, len(ids) + 1)
    plain = (end for end in ends if any(stop in tokenizer.decode(ids[:end]) for stop in stops))
    assert next((end for end in ends if finder.completed_by(ids[:end])), None) == next(plain, None)


def test_few_tokens_need_decoding(tokenizer):
    assert 0 < len(StopTexts(["</answer>"], tokenizer).closers) < len(tokenizer) / 5
