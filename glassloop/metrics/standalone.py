"""The metrics for another trainer's tensors."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from glassloop.advantages import group_advantages
from glassloop.configs.schema import MetricsConfig, ObjectiveConfig
from glassloop.metrics.batch import Batch, Values, repeats_itself
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import Categories


def compute_metrics(
    *,
    mask: Any,
    rewards: Any,
    group_ids: Sequence[Hashable],
    categories: Sequence[str | None] | None = None,
    old_logprobs: Any = None,
    logprobs: Any = None,
    rollout_logprobs: Any = None,
    ref_logprobs: Any = None,
    entropy: Any = None,
    advantages: Any = None,
    correct: Any = None,
    truncated: Any = None,
    prompt_lengths: Any = None,
    responses: Sequence[str] | None = None,
    correct_threshold: float = 0.5,
    objective: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    gather: Callable[[list[Any]], Iterable[Any]] | None = None,
) -> dict[str, float]:
    """Every metric of docs/metrics.md that the given values allow, as a flat dict.

    Values are torch tensors, numpy arrays or lists. `mask`, the log-probs and `entropy` are
    [samples, tokens]; the mask is true on tokens that the model wrote, and nothing else is read.
    The others have one entry per sample.

    `old_logprobs` (before the update) and `logprobs` (during it) stand in for each other.
    A reward of NaN or None is "not judged". Without `advantages` they are GRPO's, and without
    `correct` a sample is correct from `correct_threshold` up. `objective` and `metrics` hold keys
    of those config sections, such as `{"clip_high": 0.28}`.

    With several ranks, call it on each and pass as `gather` a function that joins every rank's
    list, such as `accelerate.utils.gather_object`. Group ids must then be unique over the ranks.
    """
    settings = MetricsConfig.model_validate(metrics or {})
    config = ObjectiveConfig.model_validate(objective or {})
    written = _array(mask) != 0 if len(mask) else np.zeros((0, 0), bool)
    if written.ndim != 2:
        raise ValueError(f"mask must be [samples, tokens], but its shape is {written.shape}.")
    per_token = {
        "old_logprobs": logprobs if old_logprobs is None else old_logprobs,
        "logprobs": old_logprobs if logprobs is None else logprobs,
        "rollout_logprobs": rollout_logprobs,
        "ref_logprobs": ref_logprobs,
        "entropy": entropy,
    }
    window = settings.repetition_window
    per_sample = {
        "rewards": rewards,
        "advantages": advantages,
        "correct": correct,
        "truncated": truncated,
        "prompt_lengths": prompt_lengths,
        "responses": None if responses is None else [repeats_itself(r, window) for r in responses],
    }
    labels = {"group_ids": group_ids, "categories": categories}

    own = {"counts": written.sum(axis=1)}
    if len(written):
        own |= {k: v[written] for k, v in _checked(per_token, written.shape, _array).items()}
        own |= _checked(per_sample, written.shape[:1], _array)
        own |= _checked(labels, written.shape[:1], _labels)
    parts = [part for part in (gather([own]) if gather else [own]) if len(part["counts"])]
    if not parts:
        return {}
    given = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    score = np.where(np.isfinite(given["rewards"]), given["rewards"], np.nan)
    names = [None if c is None else str(c) for c in given.get("categories", [None] * len(score))]
    known = Categories(names, settings.max_categories)
    if known.warning:
        warnings.warn(known.warning, stacklevel=2)
    if "advantages" not in given:
        given["advantages"] = _advantages(score, given["group_ids"], config.normalize_advantages)
    sample = Values(
        score=score,
        reward=score,
        unjudged=1.0 * np.isnan(score),
        advantage=given["advantages"],
        correct=given.get("correct", np.where(np.isnan(score), np.nan, score >= correct_threshold)),
        truncated=given.get("truncated"),
        repeats=given.get("responses"),
        prompt_length=given.get("prompt_lengths"),
        response_length=1.0 * given["counts"],
    )
    token = Values((name, given.get(name)) for name in per_token)
    batch = Batch(given["counts"], token, sample, given["group_ids"].tolist(), names, config)
    return evaluate(METRICS, batch, known, settings.aliases)


def _array(values: Any) -> np.ndarray:
    on_host = values.detach().cpu().double() if hasattr(values, "detach") else values
    return np.asarray(on_host, float)


def _labels(values: Any) -> np.ndarray:
    """Convert to plain Python values, because a tensor's elements would hash by identity."""
    return np.fromiter((v.item() if hasattr(v, "item") else v for v in values), object)


def _checked(
    given: Mapping[str, Any], shape: tuple[int, ...], convert: Callable[[Any], np.ndarray]
) -> dict[str, np.ndarray]:
    arrays = {name: convert(values) for name, values in given.items() if values is not None}
    for name, array in arrays.items():
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, but the mask calls for {shape}.")
    return arrays


def _advantages(rewards: np.ndarray, group_ids: np.ndarray, normalize: bool) -> np.ndarray:
    members = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        members[group_id].append(index)
    advantages = np.zeros(len(rewards))
    for indices in members.values():
        known = [None if np.isnan(reward) else reward for reward in rewards[indices].tolist()]
        advantages[indices] = group_advantages(known, normalize)
    return advantages
