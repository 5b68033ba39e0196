"""One pass of a model over some samples, spread over the ranks in micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.loss import MinibatchLoss
from glassloop.trainer.model.head import HeadLoss, column_names
from glassloop.trainer.model.packing import DUMMY_SAMPLE, MicroBatch, PackedRow, Work, pack, plan
from glassloop.trainer.model.zero import ZeroModel
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Sample


@dataclass
class ForwardOutput:
    """The result of a pass. It is the same on every rank, except for `tokens`.

    The first rank has all of those. The others have `logprobs` and `entropy` from a pass without a
    loss, since a later pass may read them, and none from a pass with one.
    """

    tokens: dict[Sample, dict[str, np.ndarray]] = field(default_factory=dict)  # logprobs, ...
    losses: Counter[str] = field(default_factory=Counter)  # `loss`, and each of its terms
    ranks: dict[Sample, int] = field(default_factory=dict)  # the rank that computed each sample
    work: Work = field(default_factory=Work)
    teacher_flops: int = 0


@dataclass(frozen=True)
class MicroBatchRunner:
    model: Callable[..., tuple[Tensor, ...]]  # a LogprobModel, or DeepSpeed's wrapper of one
    config: Config
    cluster: Cluster
    share_prompts: bool

    def forward(
        self,
        samples: Sequence[Sample],
        loss: MinibatchLoss | None = None,
        teacher: Teacher | None = None,
        optimizer: ZeroModel | None = None,
    ) -> ForwardOutput:
        """Score the samples. With an optimizer, also add the loss's gradient to it."""
        output, config = ForwardOutput(), self.config
        batches = self._plan(samples, teacher, output)
        results: list[tuple[list[Sample], tuple[str, ...], Tensor]] = []
        totals: dict[str, Tensor] = {}
        for number, (batch, own_teacher) in enumerate(batches, 1):
            real = [sample for row in batch for sample in row if sample is not DUMMY_SAMPLE]
            losses = loss.for_micro_batch(real, self.cluster.device) if loss and real else None
            comparison, head_loss = None, None
            if own_teacher:
                teacher_output = own_teacher.output([sample for row in batch for sample in row])
                comparison = Comparison(teacher_output, config.objective, config.overlap_k)
            if optimizer and loss:
                optimizer.expect_backward(last=number == len(batches))
                head_loss = _head_loss(losses, real, loss.tokenwise, optimizer.loss_scale)
            with torch.set_grad_enabled(optimizer is not None):
                packed = pack(batch, self.share_prompts, self.cluster.device)
                columns, value = self.model(packed, comparison, head_loss)
                if optimizer:
                    optimizer.backward(value)
            names = column_names(own_teacher is not None)
            if real:
                results.append((real, names, columns))
            if losses:
                for name, term in losses(dict(zip(names, columns, strict=True))).items():
                    totals[name] = totals.get(name, 0) + term.double()

        # Results stay on the device until here, so that the host never waits between micro-batches.
        found: dict[int, tuple[tuple[str, ...], np.ndarray]] = {}
        for members, names, columns in results:
            ends = np.cumsum([len(sample.response_ids) for sample in members])
            arrays = np.split(columns.cpu().numpy(), ends[:-1], axis=1)
            found |= {s.index: (names, array) for s, array in zip(members, arrays, strict=True)}
        sums = {name: float(total) for name, total in totals.items()}
        for their_sums in self.cluster.gather(sums):
            output.losses.update(their_sums)
        # Only the first rank, which reports, needs everything. No pass follows one with a loss.
        few = {} if loss else {i: (n[:2], array[:2]) for i, (n, array) in found.items()}
        by_index = {sample.index: sample for sample in samples}
        for share in self.cluster.exchange([found] + [few] * (self.cluster.size - 1)):
            for index, (names, array) in share.items():
                output.tokens[by_index[index]] = dict(zip(names, array, strict=True))
        return output

    def _plan(
        self, samples: Sequence[Sample], teacher: Teacher | None, output: ForwardOutput
    ) -> list[tuple[MicroBatch, Teacher | None]]:
        """Return this rank's micro-batches, each with its teacher, and add the work to `output`."""
        alike: dict[tuple[Teacher | None, bool], list[Sample]] = defaultdict(list)
        for sample in samples:
            its_teacher = teacher.teacher_for(sample) if teacher and not sample.sft_only else None
            alike[its_teacher, sample.sft_only].append(sample)
        batches, budget = [], self.config.train.micro_batch_tokens
        all_rows: list[PackedRow] = []
        for (own_teacher, _), members in alike.items():
            plans = plan(members, budget, self.cluster.size, self.share_prompts)
            batches += [(batch, own_teacher) for batch in plans[self.cluster.rank]]
            rows = [
                [r for batch in own for r in batch if r[0] is not DUMMY_SAMPLE] for own in plans
            ]
            shares = [list(chain(*own)) for own in rows]
            output.ranks |= {s: rank for rank, share in enumerate(shares) for s in share}
            if own_teacher:
                own_teacher.expect(shares)
                output.teacher_flops += own_teacher.flops(Work.of(list(chain(*rows))))
            all_rows += chain(*rows)
        output.work = Work.of(all_rows)
        return batches


def _head_loss(
    losses: Callable[..., dict[str, Tensor]] | None,
    samples: Sequence[Sample],
    tokenwise: bool,
    scale: float,
) -> HeadLoss:
    if losses is None:  # ZeRO needs a backward pass for a dummy micro-batch too. Its loss is 0.
        return HeadLoss(lambda columns: 0 * columns["logprobs"].sum(), tokenwise=True)
    return HeadLoss.of_samples(losses, [len(s.response_ids) for s in samples], tokenwise, scale)
