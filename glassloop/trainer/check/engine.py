"""The checks of the engine, whose log-probs are compared with the trainer's."""

from collections.abc import Sequence

import numpy as np

from glassloop.errors import UserError
from glassloop.rollout.engines.base import ABORTED
from glassloop.trainer.check.trial import Trial, Verdict
from glassloop.trainer.loss import Term, policy_term
from glassloop.trainer.model.rounding import rounding_differently
from glassloop.trainer.update import split_into_minibatches
from glassloop.trajectory import Group

LEAST_LIMIT = 3e-3  # of a gap in log-prob. Below it, kernels differ by more than their rounding.
MAX_UPDATES = 8


def check_sync(trial: Trial, asleep: bool = False) -> Verdict:
    """Update until stale weights would be plain to see. Then sync, and sample again.

    The prompt is the same each time, so keys and values that outlive the sync would show too.
    """
    groups = _sample(trial)
    gap, limit = _compare(trial, groups)
    if not gap <= limit:
        return Verdict(False, f"Before any update, {_gap_text(gap, limit)}")
    if asleep:
        trial.sleep()
    config = trial.config
    own = config.train.lr, trial.updater.terms
    # The policy loss is added, since a teacher that equals its student would move nothing.
    trial.updater.terms = [*own[1], Term("check", 1.0, policy_term)]
    for _ in range(MAX_UPDATES):
        trial.update(groups)
        stale, limit = _compare(trial, groups)
        if not stale <= 4 * limit:
            break
        config.train.lr *= 3
    config.train.lr, trial.updater.terms = own
    trial.sync()
    if not stale > 4 * limit:
        raise UserError(
            f"Large updates moved the log-probs by {stale:.2g}, which cannot show whether the "
            "engine follows. Check objective.policy_loss, train.eps and model.dtype."
        )
    gap, limit = _compare(trial, _sample(trial))
    moved = f"An update moved the log-probs by {stale:.2g}{' while the engine slept' * asleep}."
    return Verdict(gap <= limit, f"{moved} After the sync, {_gap_text(gap, limit)}")


def check_abort(trial: Trial) -> Verdict:
    """A long request is aborted as a short one ends, and a sync follows at once, as in a step."""
    engine, prompt = trial.engine, _prompt(trial)
    longest = trial.config.rollout.max_new_tokens
    short, long = trial.request(prompt, longest // 2), trial.request(prompt, longest)
    engine.submit(short)
    engine.submit(long)
    while not engine.poll():
        pass
    aborted = engine.abort([long.id])
    trial.sleep()
    trial.sync()
    cut = [completion for share in trial.cluster.gather(aborted) for completion in share]
    if len(cut) != trial.cluster.size or not all(
        c.finish_reason == ABORTED and 0 < len(c.token_ids) == len(c.logprobs) < longest
        for c in cut
    ):
        return Verdict(False, "An aborted request did not return the tokens that it had so far.")
    gap, limit = _compare(trial, [trial.group(prompt, cut), *_sample(trial)])
    kept = f"An aborted request kept its {len(cut[0].token_ids)} tokens."
    return Verdict(gap <= limit, f"{kept} On those and on later ones, {_gap_text(gap, limit)}")


def _prompt(trial: Trial) -> np.ndarray:
    return trial.prompt(min(trial.task.train.longest, 128))


def _sample(trial: Trial) -> list[Group]:
    """A group from each engine."""
    length = min(trial.config.rollout.max_new_tokens, 32)
    return trial.sample([_prompt(trial)] * trial.engines, [length] * 4)


def _compare(trial: Trial, groups: Sequence[Group]) -> tuple[float, float]:
    """The worst group's mean gap between the two sides, and the most that rounding explains."""
    policy = trial.policy
    (samples,) = split_into_minibatches(groups, 1)
    scores = policy.forward(samples).tokens
    with rounding_differently(policy.model):
        again = policy.forward(samples).tokens
    gaps: dict[str, list[np.ndarray]] = {}
    for sample in samples:
        gap = scores[sample]["logprobs"] - sample.trajectory.rollout_logprobs
        gaps.setdefault(sample.group_id, []).append(gap)
    worst = np.max([np.abs(np.concatenate(own)).mean() for own in gaps.values()])
    noise = np.concatenate([again[i]["logprobs"] - scores[i]["logprobs"] for i in scores])
    return float(worst), max(3 * float(np.abs(noise).mean()), LEAST_LIMIT)


def _gap_text(gap: float, limit: float) -> str:
    return f"engine and trainer differ by {gap:.2g} in log-prob (limit {limit:.2g})."
