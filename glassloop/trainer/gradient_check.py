"""At start-up, the configured loss's gradient is compared with autograd's, on made-up logits."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from glassloop.configs.schema import Config, ObjectiveConfig
from glassloop.distributed import Cluster
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.loss import MinibatchLoss, Term
from glassloop.trainer.model.head import ChunkedHead, HeadLoss
from glassloop.trainer.model.packing import sample_of
from glassloop.trajectory import Sample

log = logging.getLogger(__name__)

ADVANTAGES = (1.0, 0.0, -0.5, 0.0, 0.7, -1.2)  # one for each made-up sample
LENGTH, VOCABULARY, CHUNK = 9, 11, 4
TOLERANCE = 1e-4  # of the gradient's norm


def with_safe_shortcuts(terms: Sequence[Term], config: Config, cluster: Cluster) -> list[Term]:
    """The same terms, but with no shortcut if the shortcuts would change the gradient."""
    # The log-probs that are known beforehand: in a later update, in a step's first, and off-policy.
    cases = [{"old", "rollout"}, {"rollout"}]
    if config.on_policy_fraction < 1:
        cases.append(set())
    errors = [_gradient_error(terms, config, cluster.device, known) for known in cases]
    if (error := max(cluster.gather(max(errors)))) <= TOLERANCE:
        return list(terms)
    log.warning(
        f"With the shortcuts that loss.py declares, the gradient differs from autograd's by "
        f"{error:.1%}. They are turned off, so training is exact but slower. Correct `tokenwise` "
        "or `needs_advantage` in `loss_terms`."
    )
    return [replace(term, tokenwise=False, needs_advantage=False) for term in terms]


@torch.enable_grad()
def _gradient_error(
    terms: Sequence[Term], config: Config, device: torch.device, known: set[str]
) -> float:
    rng = np.random.default_rng(0)
    shape = len(ADVANTAGES), LENGTH, VOCABULARY
    logits, teacher = torch.tensor(rng.normal(size=(2, *shape)), dtype=torch.float32, device=device)
    targets = torch.tensor(rng.integers(VOCABULARY, size=(*shape[:2], 1)), device=device)
    student = logits.requires_grad_().log_softmax(-1)
    outputs = {
        "logprobs": student.gather(-1, targets),
        "entropy": -(student.exp() * student).sum(-1),
    }
    if config.has_teacher:  # The loss sees only a number for each token, so any divergence serves.
        outputs["divergence"] = (student.exp() * (student - teacher.log_softmax(-1))).sum(-1)
        outputs["teacher_logprobs"] = teacher.log_softmax(-1).gather(-1, targets)
    logprobs, tokens = (x.detach()[..., 0].cpu().numpy() for x in (outputs["logprobs"], targets))
    samples = _samples(tokens, logprobs, config, known)
    loss = MinibatchLoss(terms, config, samples, samples if config.has_teacher else ())
    kept = [sample.index for sample in samples if loss.has_gradient(sample)]

    def plain() -> Tensor:
        flat = {name: values.flatten() for name, values in outputs.items()}
        return loss.for_micro_batch(samples, device)(flat)["loss"]

    def as_in_training() -> Tensor:
        if not kept:
            return torch.zeros(())
        losses = loss.for_micro_batch([samples[index] for index in kept], device)
        rows, ids, theirs = (x[kept].flatten(0, 1) for x in (logits, targets, teacher))
        comparison = Comparison(theirs.__getitem__, ObjectiveConfig(beta=1), 1)
        head_loss = HeadLoss.of_samples(losses, [LENGTH] * len(kept), loss.tokenwise)
        head = ChunkedHead(None, None, CHUNK)
        return head(rows, ids[:, 0], 1.0, comparison if config.has_teacher else None, head_loss)[1]

    gradients = []
    for compute in (plain, as_in_training):
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # for a random loss
            gradients += torch.autograd.grad(compute().to(device) + 0 * logits.sum(), logits)
    expected, found = gradients
    if not expected.isfinite().all():  # No shortcut is to blame. Training skips such an update.
        return 0.0
    return float(((found - expected).norm() / expected.norm().clamp(min=1e-12)).nan_to_num(1.0))


def _samples(
    ids: np.ndarray, logprobs: np.ndarray, config: Config, known: set[str]
) -> list[Sample]:
    """Their other log-probs lie at various distances, so that only some tokens are clipped."""
    samples, rng = [], np.random.default_rng(1)
    for index, (own, advantage) in enumerate(zip(logprobs, ADVANTAGES, strict=True)):
        old, rollout, reference = own + rng.normal(size=(3, LENGTH)) * 0.3 ** (index + 1)
        sample = sample_of(np.zeros(1), ids[index], index)
        trajectory = sample.trajectory
        trajectory.advantage, trajectory.from_data = advantage, True
        trajectory.rollout_logprobs = rollout if "rollout" in known else None
        trajectory.loss_mask[3:5] = index % 3 > 0
        if "old" in known:
            trajectory.tokens["old_logprobs"] = old
        if config.needs_reference and "rollout" in known:
            trajectory.tokens["ref_logprobs"] = reference
        samples.append(sample)
    return samples
