"""A frozen model in the training process. It scores each micro-batch just before the student."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.trainer.divergence import Opinion
from glassloop.trainer.model import lora
from glassloop.trainer.model.head import Logits
from glassloop.trainer.model.logprob_model import LogprobModel, load_model, loading_device
from glassloop.trainer.model.packing import DUMMY_SAMPLE, Sample, Work, in_order, pack
from glassloop.trainer.model.probe import take_best_route
from glassloop.trainer.model.runner import MicroBatchRunner
from glassloop.trainer.model.zero import FrozenModel
from glassloop.trainer.perf import forward_flops
from glassloop.trainer.teachers.base import Teacher, as_seen

log = logging.getLogger(__name__)


class LocalTeacher(Teacher):
    def __init__(self, config: Config, cluster: Cluster, tokenizer: Any) -> None:
        self._config, self._cluster, self._tokenizer = config, cluster, tokenizer
        model = self._load(loading_device(config, cluster.device))
        if config.teacher.self_distill and config.model.lora_rank:
            lora.add_adapters(model, config)
        self._scorer = LogprobModel(
            model, config.objective.temperature, config.train.head_chunk_tokens
        )
        route = take_best_route(self._scorer, tokenizer, cluster, config.train)
        log.info(f"The teacher, {config.teacher.model or 'a moving average'}, takes the {route}.")
        self._width = model.get_input_embeddings().num_embeddings
        self._flops = forward_flops(model)
        self._frozen = FrozenModel(self._scorer, config.train, config.teacher.offload)
        self._writer: Any = None

    @contextmanager
    def attending(self, samples: Sequence[Sample]) -> Iterator[None]:
        with self._frozen.on_device():
            yield

    def opinion(self, samples: list[Sample]) -> Opinion:
        seen = [as_seen(sample, self._width) for sample in samples]
        share, device = self._scorer.route.shares_prompts, self._cluster.device
        # Hints or padding can make its input many times the student's.
        batches = in_order(seen, self._config.train.micro_batch_tokens, share)
        passes = max(self._cluster.gather(len(batches))) if self._frozen.sharded else len(batches)
        parts = []
        with torch.no_grad():
            for batch in batches + [[[DUMMY_SAMPLE]]] * (passes - len(batches)):
                part, weight, bias = self._frozen(pack(batch, share, device), as_teacher=True)
                parts.append(part)
        return Logits(torch.cat(parts[: len(batches)]), weight, bias, self._scorer.head.softcap)

    def entropies(self, samples: Sequence[Sample]) -> dict[int, np.ndarray]:
        """A pass of its own: entropy weights are scaled over a whole update before it starts."""
        budget, share = self._config.train.micro_batch_tokens, self._scorer.route.shares_prompts
        seen = [as_seen(sample, self._width) for sample in samples]
        scores = MicroBatchRunner(self._cluster, budget, share).run(self._frozen, seen)
        return {index: tokens["entropy"] for index, tokens in scores.tokens.items()}

    @contextmanager
    def writing(self) -> Iterator[Generator]:
        """From a whole copy, which waits in host memory, so that ranks need not write in step."""
        if self._writer is None:
            self._writer = self._load(torch.device("cpu"))
        engine = TransformersEngine(self._writer, self._tokenizer, self._cluster.device)
        yield engine
        engine.sleep()

    def flops(self, work: Work) -> int:
        return self._flops(work)

    def _load(self, device: torch.device) -> Any:
        model, name = self._config.model, self._config.teacher.model
        if name is None:
            return load_model(model, device)
        return load_model(model.model_copy(update={"name": name}), device, "teacher.model")
