"""Two estimators that need the whole step: REINFORCE++, and training on high-entropy tokens alone.

glassloop train quickstart objective.step_advantage=examples/step_advantage.py:high_entropy
glassloop train quickstart objective.step_advantage=examples/step_advantage.py:reinforce_pp \\
    metrics.reference_kl=true
"""

import numpy as np


def high_entropy(groups: list, share: float = 0.2) -> list[np.ndarray]:
    """GRPO's advantage, on only the step's least certain tokens (arXiv:2506.01939)."""
    samples = [t for group in groups for t in group.trajectories]
    entropies = np.concatenate([t.tokens["entropy"][t.loss_mask] for t in samples])
    threshold = np.quantile(entropies, 1 - share)
    return [t.advantage * (t.tokens["entropy"] >= threshold) for t in samples]


def reinforce_pp(groups: list, kl_coef: float = 0.01) -> list[np.ndarray]:
    """The reward minus the KL still to come, normalised over all tokens (arXiv:2501.03262)."""
    samples = [t for group in groups for t in group.trajectories]
    masks = [t.loss_mask & (t.reward is not None) for t in samples]
    returns = []
    for t, mask in zip(samples, masks, strict=True):
        old = t.tokens["old_logprobs"]
        kl = (old - t.tokens.get("ref_logprobs", old)) * mask  # It is 0 without a reference.
        returns.append((t.reward or 0) - kl_coef * kl[::-1].cumsum()[::-1])
    known = np.concatenate([own[mask] for own, mask in zip(returns, masks, strict=True)])
    mean, std = (known.mean(), known.std()) if len(known) else (0, 0)
    return [(own - mean) / (std + 1e-6) * mask for own, mask in zip(returns, masks, strict=True)]
