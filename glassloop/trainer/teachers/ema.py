"""Self-distillation's teacher: a moving average of the student."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.errors import UserError
from glassloop.trainer.model import lora
from glassloop.trainer.model.zero import shards
from glassloop.trainer.teachers.local import LocalTeacher


class EmaTeacher(LocalTeacher):
    """At ZeRO 3 each rank averages its own shards, so nothing is gathered."""

    def __init__(self, config: Config, cluster: Cluster, tokenizer: Any) -> None:
        super().__init__(config, cluster, tokenizer)
        # In bfloat16 a twentieth of a small step would round away, so the sum is kept apart.
        own = self._moving()
        self._exact = {name: t.float() for name, t in own.items() if t.dtype != torch.float32}

    def follow(self, student: nn.Module) -> None:
        newest = shards(student)
        for name, average in self._average().items():
            average.lerp_(newest[name].to(average), self._config.teacher.ema_rate)
        self._publish()

    def save(self, folder: Path) -> None:
        if self._frozen.sharded or self._cluster.rank == 0:
            average = {name: t.to("cpu", copy=True) for name, t in self._average().items()}
            save_file(average, self._path(folder))

    def load(self, folder: Path) -> None:
        try:
            stored = load_file(self._path(folder))
            for name, average in self._average().items():
                average.copy_(stored[name])
        except (OSError, KeyError, RuntimeError, SafetensorError):
            raise UserError(
                f"{folder} holds no moving average for teacher.self_distill. To start distilling "
                "from its weights, `glassloop export` it and set model.name to the result."
            ) from None
        self._publish()

    def _moving(self) -> dict[str, torch.Tensor]:
        """Under LoRA, the adapters alone."""
        own, whole = shards(self._scorer.model), not self._config.model.lora_rank
        return {name: tensor for name, tensor in own.items() if whole or lora.is_adapter(name)}

    def _average(self) -> dict[str, torch.Tensor]:
        return self._moving() | self._exact

    def _publish(self) -> None:
        own = self._moving()
        for name, average in self._exact.items():
            own[name].copy_(average)
        self._frozen.forget_gathered()

    def _path(self, folder: Path) -> Path:
        rank = self._cluster.rank if self._frozen.sharded else 0
        return folder / "zero" / f"teacher_rank{rank}.safetensors"
