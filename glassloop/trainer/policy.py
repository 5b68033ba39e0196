"""The model being trained, on the fastest route that it allows, and its frozen reference."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.trainer.cluster import Cluster
from glassloop.trainer.hardware import forward_flops
from glassloop.trainer.passes import Passes
from glassloop.trainer.probe import choose_route
from glassloop.trainer.scorer import Route, Scorer, load_model
from glassloop.trainer.zero import ZeroModel, freeze

log = logging.getLogger(__name__)


class Policy:
    def __init__(self, config: Config, cluster: Cluster, tokenizer: Any) -> None:
        self.config, self.cluster = config, cluster
        scorer = self._load()
        self.model = scorer.model
        self.route, reason = Route.PLAIN, "train.fast_path is off"
        if config.train.fast_path:
            found = cluster.gather(choose_route(scorer, tokenizer))
            self.route, reason = max(found, key=lambda choice: list(Route).index(choice[0]))
        log.info(f"Training on the {self.route.value}{reason and f', because {reason}'}.")
        scorer.take(self.route)
        if config.train.gradient_checkpointing:
            scorer.checkpoint_layers()

        self.flops = forward_flops(self.model)
        self.zero = ZeroModel(scorer, config.train, self.model.dtype)
        self.passes = Passes(
            cluster,
            config.train.micro_batch_tokens,
            self.route.shares_prompts,
            entropy_in_loss=bool(config.objective.entropy_coef),
        )
        self.reference = None
        if config.objective.kl_coef:
            reference = self._load()
            reference.take(self.route)
            self.reference = freeze(reference, config.train, reference.model.dtype)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.zero.weights(self.model)

    def _load(self) -> Scorer:
        model = load_model(self.config.model, self.cluster.device)
        return Scorer(model, self.config.rollout.temperature, self.config.train.head_chunk_tokens)
