"""The interface of an inference engine, which takes token ids and returns token ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any, Protocol

from glassloop.configs.schema import RolloutConfig
from glassloop.dependencies import fix_for
from glassloop.errors import UserError

ABORTED = "abort"


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Request:
    id: str
    prompt_ids: list[int]
    sampling: Sampling
    seed: int

    def vllm_settings(self) -> dict[str, Any]:
        """The arguments of vLLM's `SamplingParams`, apart from the stop texts."""
        return {
            "max_tokens": self.sampling.max_new_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "top_k": self.sampling.top_k,
            "seed": self.seed,
            "stop_token_ids": list(self.sampling.stop_ids),
            "ignore_eos": True,  # `stop_ids` alone decides, as in the transformers engine
            "detokenize": False,
            "logprobs": 0,  # the sampled token's and no other
            "flat_logprobs": True,
        }


@dataclass(frozen=True)
class Completion:
    id: str
    token_ids: list[int]  # the token that stopped it is included
    logprobs: list[float]  # under the distribution that was sampled, after temperature and cuts
    finish_reason: str  # "stop", "length" or ABORTED
    # The training steps completed when it was sampled. The sampler sets this, but a rollout server
    # gives each token's own, since its weights can change in the middle of a request.
    version: int | list[int] = 0

    @property
    def versions(self) -> list[int]:
        own = self.version
        return own if isinstance(own, list) else [own] * len(self.token_ids)


class Generator(Protocol):
    def submit(self, request: Request) -> None: ...

    def poll(self) -> list[Completion]:
        """Do some work, and return the requests that it finished."""


class Engine(Generator, Protocol):
    def abort(self, ids: list[str]) -> list[Completion]:
        """End these unfinished requests, and return the tokens that each has so far."""

    def sleep(self) -> None:
        """Free the device memory. Only `sync` wakes the engine, so it never has stale weights."""

    def sync(self, model: Any, weights: Iterable[tuple[str, Any]]) -> None:
        """Load a transformers model's unsharded tensors, by name. No request may be running."""

    def close(self) -> None: ...


def choose_engine(config: RolloutConfig) -> str:
    installed = find_spec("vllm") is not None
    required = config.engine == "vllm" or config.tensor_parallel > 1 or config.servers
    if required and not installed:
        raise UserError(
            "rollout.engine=vllm, rollout.tensor_parallel and rollout.servers need vLLM, which is "
            f"not installed. Set rollout.engine=transformers, or install it. {fix_for('vllm')}"
        )
    if config.engine == "transformers" or not installed:
        return "transformers"
    if not vllm_lacks_its_gpu():
        return "vllm"
    if required:
        raise UserError(
            "This build of vLLM needs a GPU, and torch sees none. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or set rollout.engine=transformers."
        )
    return "transformers"


def vllm_lacks_its_gpu() -> bool:
    """Whether a GPU build has no GPU. A CPU build has another package name, or a `+cpu` version."""
    try:
        if "cpu" in metadata.version("vllm"):
            return False
    except metadata.PackageNotFoundError:
        return False
    import torch

    return not torch.cuda.is_available()
