"""A transformers model as a function from a micro-batch to log-probs and entropies."""

import hashlib
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from glassloop.configs.schema import Config, ModelConfig
from glassloop.errors import UserError
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.model import activations, attention
from glassloop.trainer.model.attention import SharedPrompts, compiled
from glassloop.trainer.model.head import ChunkedHead, HeadLoss, read_logits
from glassloop.trainer.model.original import open_model
from glassloop.trainer.model.packing import Packed
from glassloop.trainer.model.towers import below_head


class ForwardMode(Enum):
    """The ways to compute the same numbers, fastest first."""

    FLEX = "fast path: shared prompts on flex attention, chunked head"
    SHARED = "fast path: shared prompts on SDPA, chunked head"
    ROWS = "plain path: one row per sample, chunked head"
    PLAIN = "plain path: the model's own forward pass, one row per sample"

    @property
    def shares_prompts(self) -> bool:
        return self in (ForwardMode.FLEX, ForwardMode.SHARED)


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    on_gpu = device.type == "cuda"
    # torch emulates bfloat16 on a card below compute capability 8.0, but vLLM refuses it there.
    lacks_bfloat16 = on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
    if config.dtype == "auto":
        return torch.float16 if lacks_bfloat16 else torch.bfloat16 if on_gpu else torch.float32
    if config.dtype == "bfloat16" and lacks_bfloat16:
        raise UserError(
            f"This card, {torch.cuda.get_device_name(device)}, has no bfloat16. "
            "Set model.dtype=float16."
        )
    return getattr(torch, config.dtype)


def loading_device(config: Config, device: torch.device) -> torch.device:
    """A model too large for one engine's device waits in host memory until ZeRO 3 shards it."""
    large = config.rollout.tensor_parallel > 1 and config.train.zero_stage == 3
    return torch.device("cpu") if large else device


def load_model(config: ModelConfig, device: torch.device, key: str = "model.name") -> Any:
    """Load the model in eval mode. It stays there, since dropout would make two passes differ."""
    dtype, trust = compute_dtype(config, device), config.trust_remote_code
    try:
        model, missing = open_model(config.name, dtype, trust, config._as_causal_lm)
    except (OSError, ValueError, SafetensorError, ImportError, NotImplementedError) as error:
        raise UserError(
            f"Cannot load '{config.name}' as a causal language model: "
            f"{str(error).strip().splitlines()[0]} Check {key}."
        ) from None
    if missing:
        raise UserError(
            f"'{config.name}' has no weights for {', '.join(missing[:3])}, which would start at "
            f"random. Set {key} to a whole causal language model."
        )
    if model.get_output_embeddings() is None:
        raise UserError(
            f"transformers' {type(model).__name__} names no output head for text. "
            f"Set {key} to a causal language model."
        )
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA ignores the soft cap.
    return model.to(device).eval()


def identity(model: Any) -> str:
    """Hash the start of each weight, which identifies the model even if it is moved or renamed."""
    starts = [weight.detach().flatten()[:64].bfloat16().cpu() for weight in model.parameters()]
    digest = hashlib.blake2b(torch.cat(starts).float().numpy().tobytes(), digest_size=6)
    return f"weights with hash {digest.hexdigest()}"


class LogprobModel(nn.Module):
    def __init__(self, model: Any, temperature: float, chunk: int) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.route, self.compiled = ForwardMode.PLAIN, False
        self.head = ChunkedHead(None, None, chunk)
        self._tokens = 0  # the size of the current micro-batch
        self._own_attention = model.config._attn_implementation  # There is no public getter.

    def take(self, route: ForwardMode) -> None:
        self.route = route
        name = attention.NAME if route.shares_prompts else self._own_attention
        self.model.set_attn_implementation(name)
        linear, softcap = None, None
        if route is not ForwardMode.PLAIN:
            linear = self.model.get_output_embeddings()
            softcap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        self.head = ChunkedHead(linear, softcap, self.head.chunk)
        if self.compiled:
            self.head.read = _compiled_reader()

    def set_compiled(self, on: bool) -> None:
        """All layers share one compiled graph. Its lengths are dynamic, so it is compiled once."""
        for layer in self.layers():
            vars(layer).pop("forward", None)
            if on:
                layer.forward = compiled(layer.forward, dynamic=True)
        self.compiled = on
        self.take(self.route)

    def checkpoint_layers(self, kept_tokens: int = 0) -> None:
        """Recompute activations in the backward pass, except in as many last layers as fit.

        The budget is what all layers would keep for `kept_tokens` tokens. Beyond it, a layer first
        drops only what is cheap to compute again. transformers' own switch works only in training
        mode, which would turn dropout on.
        """

        def run(forward: Any, room: float, *args: Any, **kwargs: Any) -> Any:
            if self._tokens <= kept_tokens:
                return forward(*args, **kwargs)
            if self._tokens * activations.SHARE_KEPT <= room:
                with activations.keeping_less():
                    return forward(*args, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)

        layers = self.layers()
        if not (layers or kept_tokens):
            raise UserError("This model marks no layers: set train.gradient_checkpointing=false.")
        for from_last, layer in enumerate(reversed(layers), 1):
            layer.forward = partial(run, layer.forward, kept_tokens * len(layers) / from_last)

    def forward(
        self,
        batch: Packed,
        teacher: Comparison | None = None,
        loss: HeadLoss | None = None,
        as_teacher: bool = False,
    ) -> tuple[Any, ...]:
        """Run the layers, and then `ChunkedHead.forward` on the batch's response tokens."""
        self._tokens = batch.input_ids.numel()
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if self.route.shares_prompts:
            inputs["position_ids"] = batch.positions
            inputs["shared_prompts"] = SharedPrompts(batch, self.route is ForwardMode.FLEX)
        else:
            inputs["attention_mask"] = (batch.positions >= 0).long()
        if self.route is ForwardMode.PLAIN:
            states = self.model(**inputs).logits
        else:
            states = below_head(self.model)(**inputs).last_hidden_state
        states = states.flatten(0, 1).index_select(0, batch.predictors)
        targets = None if as_teacher else batch.targets
        return self.head(states, targets, self.temperature, teacher, loss)

    def layers(self) -> list[Any]:
        """List the text model's layers. A tower's layers have no parameters left."""
        layers = (m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer))
        return [layer for layer in layers if list(layer.parameters())]


@cache
def _compiled_reader() -> Any:
    """Start-up cannot try every teacher, so a graph that fails to compile runs eagerly."""
    return torch._dynamo.config.patch(suppress_errors=True)(compiled(read_logits, dynamic=True))
