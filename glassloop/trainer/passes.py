"""One pass of a model over some samples, spread over the ranks in micro-batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from glassloop.trainer.cluster import Cluster
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.packing import FILLER, Sample, attended_pairs, pack, plan, row_tokens
from glassloop.trainer.zero import ZeroModel
from glassloop.trajectory import TEACHER_COLUMNS

Model = Callable[..., tuple[Tensor, ...]]  # a Scorer, or DeepSpeed's wrapper of one
# From a micro-batch's samples and its columns by name: its share of `loss` and of other terms.
Objective = Callable[[list[Sample], dict[str, Tensor]], dict[str, Tensor]]


@dataclass
class Scores:
    """What a pass found, the same on every rank. The mappings are keyed by a sample's index."""

    tokens: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)
    rank: dict[int, int] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)
    fed: int = 0  # the tokens that the model was given
    pairs: int = 0  # see `attended_pairs`


@dataclass(frozen=True)
class Passes:
    cluster: Cluster
    budget: int
    share_prompts: bool
    in_loss: tuple[str, ...] = ()  # the columns that the loss reads, beside the log-probs

    def run(
        self,
        model: Model,
        samples: Sequence[Sample],
        objective: Objective | None = None,
        learner: ZeroModel | None = None,
        teacher: Callable[[list[Sample]], Comparison] | None = None,
    ) -> Scores:
        """Score the samples. With a `learner`, add the objective's gradient to it as well."""
        plans = plan(samples, self.budget, self.cluster.size, self.share_prompts)
        batches = plans[self.cluster.rank]
        names = ("logprobs", "entropy", *(TEACHER_COLUMNS if teacher else ()))
        members: list[Sample] = []
        values: list[Tensor] = []
        losses: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            if learner:
                learner.expect_backward(last=number == len(batches))
            everyone = [sample for row in batch for sample in row]
            real = [sample for sample in everyone if sample is not FILLER]
            comparison = teacher(everyone) if teacher else None
            with torch.set_grad_enabled(learner is not None):
                packed = pack(batch, self.share_prompts, self.cluster.device)
                logprobs, entropy, *compared = model(packed, comparison)
                columns = [logprobs, entropy, *(compared[0] if compared else ())]
                named = {
                    name: column if name in ("logprobs", *self.in_loss) else column.detach()
                    for name, column in zip(names, columns, strict=True)
                }
                terms = objective(real, named) if objective and real else {}
                if learner:
                    # ZeRO 3 needs a filler's backward pass to visit just what a real one does.
                    read = (column.sum() for column in named.values() if column.requires_grad)
                    learner.backward(terms["loss"] if real else 0 * torch.stack([*read]).sum())
            del comparison
            if real:
                members += real
                values.append(torch.stack([column.detach() for column in columns]))
                losses |= {
                    k: losses.get(k, 0) + term.detach().double() for k, term in terms.items()
                }

        # The only wait on the device.
        ends = np.cumsum([len(sample.response_ids) for sample in members])
        arrays = np.split(torch.cat(values, 1).cpu().numpy(), ends[:-1], axis=1) if values else []
        found = {sample.index: array for sample, array in zip(members, arrays, strict=True)}
        sums = {name: float(term) for name, term in losses.items()}

        scores = Scores()
        for rank, (their_found, their_sums) in enumerate(self.cluster.gather((found, sums))):
            scores.losses.update(their_sums)
            for index, array in their_found.items():
                scores.tokens[index] = dict(zip(names, array, strict=True))
                scores.rank[index] = rank
        rows = [row for own in plans for batch in own for row in batch if row[0] is not FILLER]
        scores.fed, scores.pairs = sum(map(row_tokens, rows)), sum(map(attended_pairs, rows))
        return scores
