"""The model being trained. The speed machinery is behind `forward` and `forward_backward`."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.trainer.loss import MinibatchLoss
from glassloop.trainer.model import lora
from glassloop.trainer.model.logprob_model import LogprobModel, identity, load_model, loading_device
from glassloop.trainer.model.packing import sample_of
from glassloop.trainer.model.probe import take_best_route
from glassloop.trainer.model.rounding import UpdateSurvival
from glassloop.trainer.model.runner import ForwardOutput, MicroBatchRunner
from glassloop.trainer.model.towers import TOWERS, is_multimodal
from glassloop.trainer.model.zero import FrozenModel, ZeroModel
from glassloop.trainer.perf import forward_flops
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Sample

log = logging.getLogger(__name__)

# By default, a CPU keeps the activations of this many tokens and recomputes the others.
CPU_KEPT_TOKENS = 1280


class Policy:
    def __init__(self, config: Config, cluster: Cluster, tokenizer: Any) -> None:
        self.config, self.cluster, self.tokenizer = config, cluster, tokenizer
        self._scorer = scorer = self._load()
        self.model = scorer.model
        # A resumed run loads its reference from model.name again, so these must not change.
        self.fixed = {"model.dtype": config.model.dtype, "model.name": identity(self.model)}
        self.original = self.model.original
        if cluster.rank == 0:  # No other rank writes a model.
            self.original = self.original.in_memory()
        self._note_what_is_not_trained()
        self.adapted = bool(config.model.lora_rank)
        if self.adapted:
            lora.add_adapters(self.model, config)
        if config.model.adapter:
            self.fixed["model.adapter"] = identity(self.model)
        self.trained_weights = self.model.num_parameters(only_trainable=True)
        if self.adapted:
            total = self.model.num_parameters()
            log.info(f"LoRA trains {self.trained_weights:,} of {total:,} weights.")
        self.route_note = take_best_route(scorer, tokenizer, cluster, config.train)
        log.info(f"Training on the {self.route_note}.")
        self.route = scorer.route
        if recompute := config.train.gradient_checkpointing:
            scorer.checkpoint_layers()
        elif recompute is None and cluster.device.type == "cpu" and config.train.zero_stage < 3:
            scorer.checkpoint_layers(CPU_KEPT_TOKENS)  # At ZeRO 3, all ranks must recompute alike.

        self.flops = forward_flops(self.model)
        self.trained_flops = forward_flops(self.model, trained_only=True)
        self.optimizer = ZeroModel(scorer, config.train, self.model.dtype)
        self.survival = UpdateSurvival(self.optimizer, self.model, cluster)
        self._runner = MicroBatchRunner(self.optimizer, config, cluster, self.route.shares_prompts)
        self.reference = None  # the model as it was before training
        if config.needs_reference:
            if self.adapted and not config.model.adapter:
                reference = lora.without_adapters(self.optimizer, self.model)
            else:
                frozen = self._load()
                if config.model.adapter:
                    lora.add_adapters(frozen.model, config)
                frozen.take(self.route)
                frozen.set_compiled(scorer.compiled)
                reference = FrozenModel(frozen, config.train)
            self.reference = MicroBatchRunner(reference, config, cluster, self.route.shares_prompts)

    def forward(
        self,
        samples: Sequence[Sample],
        loss: MinibatchLoss | None = None,
        teacher: Teacher | None = None,
    ) -> ForwardOutput:
        """Compute log-probs and entropies, and the loss and teacher's columns if they are given."""
        return self._runner.forward(samples, loss, teacher)

    def forward_backward(
        self, samples: Sequence[Sample], loss: MinibatchLoss, teacher: Teacher | None
    ) -> ForwardOutput:
        """Do what `forward` does, and accumulate the loss's gradient for `optimizer.step`."""
        return self._runner.forward(samples, loss, teacher, self.optimizer)

    def logprobs_of(self, samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Score each (prompt, response) at temperature 1, as a server scores given tokens."""
        made = [sample_of(*pair, index) for index, pair in enumerate(samples)]
        temperature, self._scorer.temperature = self._scorer.temperature, 1.0
        try:
            tokens = self.forward(made).tokens
        finally:
            self._scorer.temperature = temperature
        return np.concatenate([tokens[sample]["logprobs"] for sample in made])

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight, gathered from its shards, with any LoRA adapter merged in."""
        return lora.merged(self.model, self.optimizer.weights(self.model))

    def _note_what_is_not_trained(self) -> None:
        original = self.original
        if is_multimodal(original.config) and not self.config.model._as_causal_lm:
            self.fixed[TOWERS] = "frozen"
            kept = sum(map(Tensor.numel, original.towers.values()))
            log.info(
                f"Training the text model of {type(self.model).__name__}. Its other "
                f"{kept:,} weights are kept as they are."
            )
        parts = original.config, original.config.get_text_config()
        if any(getattr(part, "output_router_logits", False) for part in parts):
            log.warning(
                "The model's config sets output_router_logits, but the routers' auxiliary "
                "load-balancing loss is not applied. Saved models keep the config's values."
            )

    def _load(self) -> LogprobModel:
        config = self.config
        model = load_model(config.model, loading_device(config, self.cluster.device))
        return LogprobModel(model, config.rollout.temperature, config.train.head_chunk_tokens)
