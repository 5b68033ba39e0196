"""An engine that needs only transformers, for machines and models that vLLM does not serve."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from glassloop import signals
from glassloop.rollout.engines.base import ABORTED, Completion, Request
from glassloop.rollout.engines.stops import StopTexts, stop_finder

BATCH_SIZE = 64


class TransformersEngine:
    """Samples from a whole copy of the model, so that ranks need not generate in step.

    A poll returns early at a signal, or if it is `interruptible` and half its batch has ended.
    The next one continues the rest.
    """

    def __init__(
        self, model: Any, tokenizer: Any, device: torch.device, interruptible: bool = False
    ) -> None:
        self._interruptible = interruptible
        self.model = model.requires_grad_(False).to(device)
        self.model.generation_config = GenerationConfig()  # no defaults from the model's files
        self._stop_texts = stop_finder(lambda: tokenizer)
        self._device = device
        self._waiting: list[_Sequence] = []
        self._asleep = False

    def submit(self, request: Request) -> None:
        if self._asleep:
            raise RuntimeError("The engine is asleep and holds no weights: sync it first.")
        stops = self._stop_texts(request.sampling.stop) if request.sampling.stop else None
        self._waiting.append(_Sequence(request, stops, self._device))

    def poll(self) -> list[Completion]:
        if not (batch := self._waiting[:BATCH_SIZE]):
            return []

        def finished(*_: Any, **__: Any) -> torch.Tensor:
            ended = torch.tensor([bool(seq.finish_reason) for seq in batch], device=self._device)
            enough = self._interruptible and 2 * ended.sum() >= len(batch)
            return ended | enough | bool(signals.pending())

        contexts = [seq.request.prompt_ids + seq.ids for seq in batch]
        width = max(map(len, contexts))
        padded = [[-1] * (width - len(context)) + context for context in contexts]
        ids = torch.tensor(padded, device=self._device)
        self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(s.request.sampling.max_new_tokens - len(s.ids) for s in batch),
            do_sample=False,
            use_cache=True,
            logits_processor=[_Chooser(batch)],
            stopping_criteria=[finished],
        )
        return self.abort([seq.request.id for seq in batch if seq.finish_reason])

    def abort(self, ids: list[str]) -> list[Completion]:
        gone = [seq for seq in self._waiting if seq.request.id in ids]
        self._waiting = [seq for seq in self._waiting if seq.request.id not in ids]
        return [
            Completion(s.request.id, s.ids, s.logprobs, s.finish_reason or ABORTED) for s in gone
        ]

    def sleep(self) -> None:
        self.model.to("cpu")
        self._asleep = True

    def sync(self, model: Any, weights: Iterable[tuple[str, Any]]) -> None:
        if self._waiting:
            raise RuntimeError("Requests are still running: abort them before a weight sync.")
        self.model.to(self._device)
        for name, tensor in weights:
            self.model.get_parameter_or_buffer(name).copy_(tensor)
        self._asleep = False

    def close(self) -> None:
        del self.model


class _Chooser:
    """`generate` has one random stream for all rows, so we sample and force our tokens."""

    def __init__(self, batch: list["_Sequence"]) -> None:
        self._batch = batch

    def __call__(self, _: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        chosen = [seq.next_token(row) for seq, row in zip(self._batch, logits, strict=True)]
        index = torch.tensor(chosen, device=logits.device)[:, None]
        return torch.zeros_like(logits).scatter_(1, index, 1.0)


class _Sequence:
    """One request's tokens so far, and its own random stream."""

    def __init__(self, request: Request, stops: StopTexts | None, device: torch.device) -> None:
        self.request = request
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason = ""
        self._stops = stops
        self._generator = torch.Generator(device).manual_seed(request.seed)

    def next_token(self, logits: torch.Tensor) -> int:
        if self.finish_reason:
            return 0
        sampling = self.request.sampling
        logits = logits[None].float()
        if sampling.temperature > 0:
            logits = logits / sampling.temperature
            if sampling.top_k:
                logits = TopKLogitsWarper(sampling.top_k)(None, logits)
            if sampling.top_p < 1:
                logits = TopPLogitsWarper(sampling.top_p)(None, logits)
            token = int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
        else:
            token = int(logits.argmax())
        self.ids.append(token)
        self.logprobs.append(float(logits.log_softmax(-1)[0, token]))

        if token in sampling.stop_ids or (self._stops and self._stops.completed_by(self.ids)):
            self.finish_reason = "stop"
        elif len(self.ids) == sampling.max_new_tokens:
            self.finish_reason = "length"
        return token
