"""The objective and its updates in plain PyTorch: float64, one sample and one token at a time."""

import numpy as np
import torch
from tiny import open_model, plain_scores


def sample_losses(cur, old, roll, ref, entropy, advantage, o):
    """Each token's loss, for one sample."""
    losses = []
    for t in range(len(cur)):
        ratio = torch.exp((cur - old).mean() if o.ratio == "sequence" else cur[t] - old[t])
        high = 1 + (o.clip_low if o.clip_high is None else o.clip_high)
        loss = max(-advantage * ratio, -advantage * torch.clamp(ratio, 1 - o.clip_low, high))
        if advantage < 0 and o.dual_clip and loss > -o.dual_clip * advantage:
            loss = ratio * 0 - o.dual_clip * advantage

        weight = float(
            torch.exp((old - roll).sum() if o.importance == "sequence" else old[t] - roll[t])
        )
        low = 1 / o.importance_max if o.importance_min is None else o.importance_min
        if o.importance == "none":
            weight = 1
        elif o.importance_mode == "truncate":
            weight = min(weight, o.importance_max)
        elif not low <= weight <= o.importance_max:
            weight = 0

        u = ref[t] - cur[t]
        kl = {"k1": -u, "k2": u * u / 2, "k3": torch.exp(u) - u - 1}[o.kl_estimator]
        losses.append(
            o.policy_weight * weight * loss + o.kl_coef * kl - o.entropy_coef * entropy[t]
        )
    return torch.stack(losses)


class PlainTrainer:
    def __init__(self, config):
        self.config, train = config, config.train
        self.model = open_model(config.model.name, torch.float64)
        self.reference = open_model(config.model.name, torch.float64)
        groups = [
            {"params": [p], "weight_decay": train.weight_decay * (p.ndim > 1)}
            for p in self.model.parameters()
        ]
        self.optimizer = torch.optim.AdamW(groups, train.lr, train.betas, train.eps)

    def step(self, groups):
        """Returns the mean loss and gradient norm of the step's updates."""
        config, o = self.config, self.config.objective
        with torch.no_grad():
            fixed = {
                id(t): [self._score(model, g, t)[0] for model in (self.model, self.reference)]
                for g in groups
                for t in g.trajectories
            }
        results = []
        for numbers in np.array_split(range(len(groups)), config.train.updates_per_step):
            samples = [(groups[i], t) for i in numbers for t in groups[i].trajectories]
            losses = []
            for g, t in samples:
                if not (o.mask_truncated and t.finish_reason == "length"):
                    (cur, entropy), (old, ref) = self._score(self.model, g, t), fixed[id(t)]
                    roll = torch.tensor(t.rollout_logprobs)
                    losses.append(sample_losses(cur, old, roll, ref, entropy, t.advantage, o))
            tokens = torch.cat(losses)
            loss = {
                "token_mean": tokens.mean(),
                "sequence_mean": torch.stack([part.mean() for part in losses]).mean(),
                "fixed_length": tokens.sum() / (len(samples) * config.rollout.max_new_tokens),
            }[o.aggregation]
            self.optimizer.zero_grad()
            loss.backward()
            limit = config.train.max_grad_norm or np.inf
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
            self.optimizer.step()
            results.append((loss.item(), norm.item()))
        return np.mean(results, axis=0)

    def _score(self, model, group, trajectory):
        temperature = self.config.rollout.temperature
        return plain_scores(model, group.prompt_ids, trajectory.response_ids, temperature)
