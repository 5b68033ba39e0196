"""A frozen model in the training process. It scores each micro-batch just before the student."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trainer.divergence import TeacherOutput
from glassloop.trainer.model.head import Logits
from glassloop.trainer.model.logprob_model import LogprobModel, load_model, loading_device
from glassloop.trainer.model.packing import DUMMY_SAMPLE, Work, in_order, pack
from glassloop.trainer.model.probe import take_best_route
from glassloop.trainer.model.runner import MicroBatchRunner
from glassloop.trainer.model.zero import FrozenModel
from glassloop.trainer.perf import forward_flops
from glassloop.trainer.teachers.base import Teacher, within_vocabulary
from glassloop.trajectory import Group, Problem, Sample

log = logging.getLogger(__name__)


class LocalTeacher(Teacher):
    def __init__(self, config: Config, cluster: Cluster, chat: ChatTokenizer) -> None:
        self._config, self._cluster, self._chat = config, cluster, chat
        model = self._load(loading_device(config, cluster.device))
        self._scorer = LogprobModel(
            model, config.objective.temperature, config.train.head_chunk_tokens
        )
        route = take_best_route(self._scorer, chat.tokenizer, cluster, config.train)
        log.info(f"The teacher, {config.teacher.model or 'a moving average'}, takes the {route}.")
        self._width = model.get_input_embeddings().num_embeddings
        self._flops = forward_flops(model)
        self._frozen = FrozenModel(self._scorer, config.train, config.teacher.offload)
        self._share_prompts = self._scorer.route.shares_prompts
        self._writer: Any = None

    def prepare(self, groups: Sequence[Group]) -> None:
        if groups:  # One of several teachers may have nothing to score in this step.
            self._frozen.to_device()

    def after_step(self, student: Any, updated: bool) -> None:
        self._frozen.offload()

    def output(self, samples: list[Sample]) -> TeacherOutput:
        """Only the hidden states are kept. The head turns them into logits a chunk at a time."""
        inputs = [self._as_input(sample) for sample in samples]
        # Hints or padding can make these many times as long as the student's micro-batch.
        batches = in_order(inputs, self._config.train.micro_batch_tokens, self._share_prompts)
        passes = max(self._cluster.gather(len(batches))) if self._frozen.sharded else len(batches)
        parts = []
        with torch.no_grad():
            for batch in batches + [[[DUMMY_SAMPLE]]] * (passes - len(batches)):
                packed = pack(batch, self._share_prompts, self._cluster.device)
                part, weight, bias = self._frozen(packed, as_teacher=True)
                parts.append(part)
        return Logits(torch.cat(parts[: len(batches)]), weight, bias, self._scorer.head.softcap)

    def entropies(self, samples: Sequence[Sample]) -> dict[Sample, np.ndarray]:
        """This takes a pass of its own, since the loss needs their mean before it starts."""
        runner = MicroBatchRunner(self._frozen, self._config, self._cluster, self._share_prompts)
        inputs = {sample: self._as_input(sample) for sample in samples}
        tokens = runner.forward(list(inputs.values())).tokens
        return {sample: tokens[given]["entropy"] for sample, given in inputs.items()}

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]:
        """A whole copy writes, so that ranks need not keep in step. It waits in host memory."""
        if self._writer is None:
            self._writer = self._load(torch.device("cpu"))
        engine = TransformersEngine(self._writer, self._chat.tokenizer, self._cluster.device)
        yield engine, list(problems)
        engine.sleep()

    def flops(self, work: Work) -> int:
        return self._flops(work)

    def _as_input(self, sample: Sample) -> Sample:
        return within_vocabulary(sample, self._width)

    def _load(self, device: torch.device) -> Any:
        settings = self._config.model.model_copy(update={"name": self._config.teacher.model})
        settings._as_causal_lm = False  # No checkpoint holds this model's weights.
        return load_model(settings, device, "teacher.model")
