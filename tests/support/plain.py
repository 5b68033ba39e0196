"""The objective and its updates in plain PyTorch: float64, one sample and one token at a time."""

import numpy as np
import torch
from support.tiny import open_model, plain_logprobs, plain_scores


def importance_weight(old, roll, t, o):
    if o.importance == "none" or roll is None:
        return 1
    gap = (old - roll).sum() if o.importance == "sequence" else old[t] - roll[t]
    weight = float(torch.exp(gap))
    low = 1 / o.importance_max if o.importance_min is None else o.importance_min
    if o.importance_mode == "truncate":
        return min(weight, o.importance_max)
    return weight if low <= weight <= o.importance_max else 0


def sample_losses(cur, old, roll, ref, entropy, advantage, o):
    """Each token's loss, for one sample."""
    losses = []
    for t in range(len(cur)):
        ratio = torch.exp((cur - old).mean() if o.ratio == "sequence" else cur[t] - old[t])
        high = 1 + (o.clip_low if o.clip_high is None else o.clip_high)
        loss = max(-advantage * ratio, -advantage * torch.clamp(ratio, 1 - o.clip_low, high))
        if advantage < 0 and o.dual_clip and loss > -o.dual_clip * advantage:
            loss = ratio * 0 - o.dual_clip * advantage
        weight = importance_weight(old, roll, t, o)
        u = ref[t] - cur[t]
        kl = {"k1": -u, "k2": u * u / 2, "k3": torch.exp(u) - u - 1}[o.kl_estimator]
        losses.append(
            o.policy_weight * weight * loss + o.kl_coef * kl - o.entropy_coef * entropy[t]
        )
    return torch.stack(losses)


def divergence(student, teacher, token, o):
    """At one position, from probabilities."""
    if o.distill_estimator == "sampled":
        return (student[token] / teacher[token]).log().detach() * student[token].log()
    width = min(len(student), len(teacher))
    ids = list(range(width))
    if o.top_k:
        ranked = (teacher if o.top_k_ids == "teacher" else student).argsort(descending=True)
        ids = [i for i in ranked[: o.top_k].tolist() if i < width]
    s, t = student[ids], teacher[ids]
    if o.top_k and o.top_k_tail:
        s, t = (torch.cat([p, (1 - p.sum())[None]]) for p in (s, t))
    s, t = s / s.sum(), t / t.sum()
    if o.beta == 0:
        return (t * (t / s).log()).sum()
    if o.beta == 1:
        return (s * (s / t).log()).sum()
    m = o.beta * t + (1 - o.beta) * s
    return o.beta * (t * (t / m).log()).sum() + (1 - o.beta) * (s * (s / m).log()).sum()


def gaps(student, teacher, token, k):
    """The comparison's columns at one position, from probabilities over one vocabulary."""
    tops = [set(p.argsort(descending=True)[:k].tolist()) for p in (student, teacher)]
    return {
        "teacher_logprobs": teacher[token].log(),
        "teacher_gap": (teacher[token] / student[token]).log(),
        "topk_overlap": len(tops[0] & tops[1]) / k,
        "teacher_topk_mass": teacher[list(tops[1])].sum(),
        "forward_kl": (teacher * (teacher / student).log()).sum(),
        "reverse_kl": (student * (student / teacher).log()).sum(),
        "teacher_entropy": -(teacher * teacher.log()).sum(),
        "student_entropy": -(student * student.log()).sum(),
    }


class PlainTrainer:
    def __init__(self, config):
        self.config, train = config, config.train
        self.model = open_model(config.model.name, torch.float64)
        self.reference = open_model(config.model.name, torch.float64)
        self.teacher = open_model(config.teacher.model or config.model.name, torch.float64)
        self.by_source = {
            source: open_model(name, torch.float64)
            for source, name in config.teacher.by_source.items()
        }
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
            losses, divergences, confidences = [], [], []
            for g, t in samples:
                if o.mask_truncated and t.finish_reason in ("length", "loop"):
                    continue
                (cur, entropy), (old, ref) = self._score(self.model, g, t), fixed[id(t)]
                roll = None if t.rollout_logprobs is None else torch.tensor(t.rollout_logprobs)
                own = sample_losses(cur, old, roll, ref, entropy, t.advantage, o)
                losses.append(own[t.loss_mask])
                if o.distill_weight and (t.hint or not config.teacher.self_distill):
                    ratio = 1 if roll is None else (cur - old).detach().exp().clamp(max=2)
                    weights = torch.tensor(
                        [importance_weight(old, roll, i, o) for i in range(len(cur))]
                    )
                    student, teacher = self.distributions(g, t)
                    rows = zip(student, teacher, t.response_ids, strict=True)
                    own = torch.stack([divergence(*row, o) for row in rows])
                    divergences.append((own * ratio * weights)[t.loss_mask])
                    confidences.append((teacher * teacher.log()).sum(-1).exp()[t.loss_mask])
            if o.entropy_weighting:
                mean = torch.cat(confidences).mean()
                divergences = [d * c / mean for d, c in zip(divergences, confidences, strict=True)]
            loss = self._aggregate(losses, len(samples))
            if divergences:
                loss = loss + o.distill_weight * self._aggregate(divergences, len(samples))
            self.optimizer.zero_grad()
            loss.backward()
            limit = config.train.max_grad_norm or np.inf
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
            self.optimizer.step()
            results.append((loss.item(), norm.item()))
        if config.teacher.self_distill:
            rate = config.teacher.ema_rate
            for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                old.data = (1 - rate) * old.data + rate * new.data
        return np.mean(results, axis=0)

    def distributions(self, group, t):
        """The student's and the teacher's probabilities at each position."""
        temperature = self.config.objective.temperature
        prompt = t.hint.prompt_ids if t.hint else group.prompt_ids
        student = plain_logprobs(self.model, group.prompt_ids, t.response_ids, temperature)
        model = self.by_source.get(group.problem.source, self.teacher)
        teacher = plain_logprobs(model, prompt, t.response_ids, temperature)
        return student.exp(), teacher.exp().detach()

    def _aggregate(self, losses, samples):
        tokens = torch.cat(losses)
        return {
            "token_mean": tokens.mean(),
            "sequence_mean": torch.stack([part.mean() for part in losses]).mean(),
            "fixed_length": tokens.sum() / (samples * self.config.rollout.max_new_tokens),
        }[self.config.objective.aggregation]

    def _score(self, model, group, trajectory):
        temperature = self.config.rollout.temperature
        return plain_scores(model, group.prompt_ids, trajectory.response_ids, temperature)
