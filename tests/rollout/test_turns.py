"""A turn is the same wherever it is cut into requests."""

from hypothesis import given
from hypothesis import strategies as st

from glassloop.rollout.engines.base import ABORTED, Completion, Sampling
from glassloop.rollout.turn import Turn, is_loop


def decode(ids):
    return bytes(ids).decode()


def play(text, limit, stop=(), cuts=(), loop_tokens=None):
    """The model writes `text`, and is aborted at each cut. A request sees only its own tokens."""
    turn, cuts, seeds, version = Turn("t", [0], Sampling(limit, stop=stop)), sorted(cuts), [], 0
    requests, reply = turn.play(0, loop_tokens, decode), None
    while True:
        try:
            request = requests.send(reply)
        except StopIteration:
            return turn, seeds
        start, ids, reason = len(request.prompt_ids) - 1, [], ""
        assert request.prompt_ids == [0, *text[:start].encode()]
        while not reason:
            if cuts and cuts[0] <= start + len(ids):
                cuts, reason = cuts[1:], ABORTED
                break
            ids.append(ord(text[start + len(ids)]))
            if any(each in decode(ids) for each in stop):
                reason = "stop"
            elif len(ids) == request.sampling.max_new_tokens:
                reason = "length"
        seeds += [request.seed] * bool(ids)
        logprobs = [float(start + i) for i in range(len(ids))]
        reply, version = Completion(request.id, ids, logprobs, reason, version + 1), version + 1


@given(
    st.text("abc", min_size=40, max_size=40),
    st.integers(1, 40),
    st.lists(st.text("abc", min_size=2, max_size=5), max_size=2),
    st.lists(st.integers(0, 40), max_size=30),
)
def test_cuts_change_neither_tokens_nor_the_ending(text, limit, stop, cuts):
    turn, seeds = play(text, limit, tuple(stop), cuts)
    ends = [text.index(each) + len(each) for each in stop if each in text[:limit]]
    assert decode(turn.ids) == text[: min(ends, default=limit)]
    assert turn.finish_reason == ("stop" if ends else "length")
    assert turn.logprobs == list(range(len(turn.ids))) and len(turn.versions) == len(turn.ids)
    assert len(set(seeds)) == len(seeds)


@given(st.integers(0, 30), st.integers(1, 4), st.lists(st.integers(0, 80), max_size=10))
def test_a_loop_ends_at_the_first_window_that_it_fills(start, period, cuts):
    text = "".join(chr(65 + i) for i in range(start)) + "wxyz"[:period] * 100
    turn, _ = play(text, 100, cuts=cuts, loop_tokens=16)
    assert (turn.finish_reason, len(turn.ids)) == ("loop", -(-start // 16) * 16 + 16)


def test_three_repeats_or_one_slip_are_no_loop():
    assert is_loop([1, 2, 3, 4] * 4) and is_loop([1, 2, 3] * 5 + [1])
    assert not is_loop([1, 2, 3, 4, 5] * 3 + [1]) and not is_loop([7] * 9 + [8] + [7] * 6)
    turn, _ = play("abcde" * 20, 50, loop_tokens=16)
    assert (turn.finish_reason, len(turn.ids)) == ("length", 50)
