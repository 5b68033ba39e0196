"""Self-distillation's teacher: an exponential moving average of the student, which sees a hint."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.errors import UserError
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trainer.checkpoint.reshard import copy_part
from glassloop.trainer.checkpoint.state import DamagedCheckpoint, read_state
from glassloop.trainer.model import lora
from glassloop.trainer.model.logprob_model import load_model
from glassloop.trainer.model.zero import shards
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.teachers.hints import add_hints
from glassloop.trainer.teachers.local import LocalTeacher
from glassloop.trajectory import Group, Sample


class EmaTeacher(LocalTeacher):
    """At ZeRO 3 each rank averages its own shards, so nothing is gathered."""

    uses_hints = True

    def __init__(self, config: Config, cluster: Cluster, chat: ChatTokenizer) -> None:
        super().__init__(config, cluster, chat)
        # In 16 bits a small step of the average would round away, so it has a float32 copy.
        weights = self._weights().items()
        self._exact = {name: t.float() for name, t in weights if t.dtype != torch.float32}

    def prepare(self, groups: Sequence[Group]) -> None:
        super().prepare(groups)
        for group in groups:
            add_hints(group, self._chat, self._config.teacher)

    def teacher_for(self, sample: Sample) -> Teacher | None:
        return self if sample.trajectory.hint else None

    def after_step(self, student: Any, updated: bool) -> None:
        super().after_step(student, updated)
        if updated:
            newest = shards(student)
            for name, average in self._average().items():
                average.lerp_(newest[name].to(average), self._config.teacher.ema_rate)
            self._copy_to_model()

    def save(self, checkpoint: Path) -> None:
        if self._frozen.sharded or self._cluster.rank == 0:
            average = {name: t.to("cpu", copy=True) for name, t in self._average().items()}
            save_file(average, _path(checkpoint, self._cluster.rank))

    def restore(self, checkpoint: Path) -> None:
        """The average may be stored whole or in any number of shards, and be held either way."""
        rank, ranks = (self._cluster.rank, self._cluster.size) if self._frozen.sharded else (0, 1)
        try:
            state = read_state(checkpoint)
            writers = state.ranks if state.zero_stage == 3 else 1
            stored = [load_file(_path(checkpoint, writer)) for writer in range(writers)]
            for name, average in self._average().items():
                pieces, size = [file[name].view(-1) for file in stored], average.numel()
                if abs(sum(map(len, pieces)) - ranks * size) >= max(writers, ranks):
                    raise KeyError(name)  # The sizes differ by more than the padding.
                copy_part(pieces, rank * size, average.view(-1))
        except (OSError, KeyError, RuntimeError, SafetensorError, DamagedCheckpoint):
            raise UserError(
                f"{checkpoint} holds no moving average for teacher.self_distill. To start "
                "distilling from its weights, `glassloop export` it and use that as model.name."
            ) from None
        self._copy_to_model()

    def _as_input(self, sample: Sample) -> Sample:
        hint = sample.trajectory.hint
        return replace(sample, prompt_ids=hint.prompt_of(sample.segment)) if hint else sample

    def _load(self, device: torch.device) -> Any:
        model = load_model(self._config.model, device)
        if self._config.model.lora_rank:
            lora.add_adapters(model, self._config)
        return model

    def _weights(self) -> dict[str, torch.Tensor]:
        """The weights that follow the student. With LoRA, those are only the adapters."""
        own, whole = shards(self._scorer.model), not self._config.model.lora_rank
        return {name: tensor for name, tensor in own.items() if whole or lora.is_adapter(name)}

    def _average(self) -> dict[str, torch.Tensor]:
        return self._weights() | self._exact

    def _copy_to_model(self) -> None:
        weights = self._weights()
        for name, average in self._exact.items():
            weights[name].copy_(average)
        self._frozen.forget_gathered()


def _path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / "zero" / f"teacher_rank{rank}.safetensors"
