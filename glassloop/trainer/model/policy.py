"""The model being trained, on the fastest route that it allows, with its reference and teacher."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.trainer.model import lora
from glassloop.trainer.model.logprob_model import LogprobModel, identity, load_model, loading_device
from glassloop.trainer.model.probe import take_best_route
from glassloop.trainer.model.rounding import UpdateSurvival
from glassloop.trainer.model.runner import MicroBatchRunner, Model
from glassloop.trainer.model.zero import FrozenModel, ZeroModel
from glassloop.trainer.perf import forward_flops
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.teachers.checks import Served
from glassloop.trainer.teachers.ema import EmaTeacher
from glassloop.trainer.teachers.local import LocalTeacher
from glassloop.trainer.teachers.served import ServedTeacher

log = logging.getLogger(__name__)

# By default a CPU keeps this many tokens' activations, so that a shared prompt costs no memory.
CPU_KEPT_TOKENS = 1280


class Policy:
    def __init__(
        self, config: Config, cluster: Cluster, tokenizer: Any, served: Served | None = None
    ) -> None:
        self.config, self.cluster = config, cluster
        scorer = self._load()
        self.model = scorer.model
        # A checkpoint holds neither the reference nor the tokenizer that the run goes on with.
        self.fixed = {"model.dtype": config.model.dtype, "model.name": identity(self.model)}
        self.adapted = bool(config.model.lora_rank)
        if self.adapted:
            lora.add_adapters(self.model, config)
            self._log_adapters()
        self.route_note = take_best_route(scorer, tokenizer, cluster, config.train)
        log.info(f"Training on the {self.route_note}.")
        self.route = scorer.route
        if recompute := config.train.gradient_checkpointing:
            scorer.checkpoint_layers()
        elif recompute is None and cluster.device.type == "cpu" and config.train.zero_stage < 3:
            scorer.checkpoint_layers(CPU_KEPT_TOKENS)  # at ZeRO 3, ranks must all choose alike

        # Before the optimizer takes its room: a teacher is whole until it is sharded or offloaded.
        self.teacher: Teacher | None = None
        if served:
            self.teacher = ServedTeacher(served.server, served.k, served.width, cluster)
        elif config.teacher.kind:
            kind = EmaTeacher if config.teacher.self_distill else LocalTeacher
            self.teacher = kind(config, cluster, tokenizer)

        self.flops = forward_flops(self.model)
        self.trained_flops = forward_flops(self.model, trained_only=True)
        self.zero = ZeroModel(scorer, config.train, self.model.dtype)
        self.passes = MicroBatchRunner(
            cluster, config.train.micro_batch_tokens, self.route.shares_prompts
        )
        self.survival = UpdateSurvival(self.zero, self.model, cluster)
        needs_reference = config.objective.kl_coef or config.metrics.reference_kl
        self.reference = self._reference(scorer.compiled) if needs_reference else None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """As the plain model has them: any adapters are merged in."""
        return lora.merged(self.model, self.zero.weights(self.model))

    def save(self, folder: Path) -> None:
        self.zero.save(folder)
        if isinstance(self.teacher, EmaTeacher):
            self.teacher.save(folder)

    def restore(self, folder: Path) -> None:
        self.zero.load(folder)
        if isinstance(self.teacher, EmaTeacher):
            self.teacher.load(folder)

    def _reference(self, compiled: bool) -> Model:
        if self.adapted:
            return lora.without_adapters(self.zero, self.model)
        reference = self._load()
        reference.take(self.route)
        reference.set_compiled(compiled)
        return FrozenModel(reference, self.config.train)

    def _log_adapters(self) -> None:
        trained, total = (self.model.num_parameters(only_trainable=x) for x in (True, False))
        log.info(f"LoRA trains {trained:,} of {total:,} weights.")

    def _load(self) -> LogprobModel:
        model = load_model(self.config.model, loading_device(self.config, self.cluster.device))
        return LogprobModel(
            model, self.config.rollout.temperature, self.config.train.head_chunk_tokens
        )
