"""One pass of a model over some samples, spread over the ranks in micro-batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from glassloop.distributed import Cluster
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.minibatch import Minibatch
from glassloop.trainer.model.packing import DUMMY_SAMPLE, Sample, Work, pack, plan
from glassloop.trainer.model.readout import column_names
from glassloop.trainer.model.zero import ZeroModel

Model = Callable[..., tuple[Tensor, ...]]  # a Scorer, or DeepSpeed's wrapper of one


@dataclass
class ForwardOutput:
    """What a pass found, the same on every rank. The mappings are keyed by a sample's index."""

    tokens: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)
    rank: dict[int, int] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)
    work: Work = field(default_factory=Work)


@dataclass(frozen=True)
class MicroBatchRunner:
    cluster: Cluster
    budget: int
    share_prompts: bool

    def run(
        self,
        model: Model,
        samples: Sequence[Sample],
        minibatch: Minibatch | None = None,
        learner: ZeroModel | None = None,
        teacher: Callable[[list[Sample]], Comparison] | None = None,
    ) -> ForwardOutput:
        """Score the samples. With a `learner`, add the minibatch's gradient to it as well."""
        plans = plan(samples, self.budget, self.cluster.size, self.share_prompts)
        batches = plans[self.cluster.rank]
        names = column_names(teacher is not None)
        members: list[Sample] = []
        values: list[Tensor] = []
        losses: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            if learner:
                learner.expect_backward(last=number == len(batches))
            everyone = [sample for row in batch for sample in row]
            real = [sample for sample in everyone if sample is not DUMMY_SAMPLE]
            comparison = teacher(everyone) if teacher else None
            device = self.cluster.device
            terms = minibatch.terms(real, device) if minibatch and real else None
            with torch.set_grad_enabled(learner is not None):
                loss = minibatch.loss(terms, learner.loss_scale) if learner and minibatch else None
                columns, value = model(pack(batch, self.share_prompts, device), comparison, loss)
                del comparison
                if learner:
                    learner.backward(value)
            if real:
                members += real
                values.append(columns)
            if terms:
                for name, term in terms(dict(zip(names, columns, strict=True))).items():
                    losses[name] = losses.get(name, 0) + term.double()

        # The only wait on the device.
        ends = np.cumsum([len(sample.response_ids) for sample in members])
        arrays = np.split(torch.cat(values, 1).cpu().numpy(), ends[:-1], axis=1) if values else []
        found = {sample.index: array for sample, array in zip(members, arrays, strict=True)}
        sums = {name: float(term) for name, term in losses.items()}

        scores = ForwardOutput()
        for rank, (their_found, their_sums) in enumerate(self.cluster.gather((found, sums))):
            scores.losses.update(their_sums)
            for index, array in their_found.items():
                scores.tokens[index] = dict(zip(names, array, strict=True))
                scores.rank[index] = rank
        rows = [
            row for own in plans for batch in own for row in batch if row[0] is not DUMMY_SAMPLE
        ]
        scores.work = Work.of(rows)
        return scores
