"""LoRA. No other module imports peft, and this one only for a run that has adapters."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glassloop.configs.schema import Config
from glassloop.errors import UserError, did_you_mean
from glassloop.trainer.model.precision import round_stochastically

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE, _A, _B = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"

Named = Iterable[tuple[str, Tensor]]


def add_adapters(model: Any, config: Config) -> None:
    """In place, freezing the rest. Every rank, and an averaged teacher, draws the same start."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = _targets(model, config.model.lora_targets)
    base = Path(config.model.name)
    settings = LoraConfig(
        r=config.model.lora_rank,
        lora_alpha=config.model.lora_alpha,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.run.seed)
        inject_adapter_in_model(settings, model)
    if model.dtype.itemsize == 2:
        for name in layers:
            _add_before_rounding(model.get_submodule(name))
    settings.base_model_name_or_path = str(base.resolve()) if base.is_dir() else config.model.name
    model.eval()


def _add_before_rounding(layer: Any) -> None:
    """Make one matrix product add the adapter's output to W x, while that is still in float32.

    peft adds it afterwards. A small output then rounds away, and the trainer scores a policy that
    has learnt less than the engine's.
    """
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]

    def base_forward(inputs: Tensor, extra: Tensor) -> Tensor:
        total = _LinearPlus.apply(inputs, base.weight, extra, layer.fan_in_fan_out)
        return total if base.bias is None else total + base.bias

    # The modules are still called, which is when ZeRO 3 gathers their weights.
    base.forward = base_forward
    layer.forward = lambda inputs: base(inputs, up(down(inputs)) * layer.scaling["default"])


class _LinearPlus(torch.autograd.Function):
    """x W + extra, for a frozen W. Autograd would keep a view of W, which ZeRO 3 cannot release."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, extra: Tensor, turned: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.turned = turned
        rows = inputs.flatten(0, -2)
        return torch.addmm(extra.flatten(0, -2), rows, weight if turned else weight.T).view_as(
            extra
        )

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (weight,), (grad,) = ctx.saved_tensors, grads
        d_inputs = grad @ (weight.T if ctx.turned else weight) if ctx.needs_input_grad[0] else None
        return d_inputs, None, grad, None


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B))


def adapted_layers(model: Any) -> list[str]:
    return [name.removesuffix(_B) for name, _ in model.named_parameters() if name.endswith(_B)]


def merged(model: Any, weights: Named) -> Iterator[tuple[str, Tensor]]:
    """W + scale B A, a layer at a time and rounded once, under the plain model's names.

    peft's merge works in place, and undoing it in 16 bits would wear the base weights down.
    """
    held: dict[str, Tensor] = {}
    for name, tensor in weights:
        if name.endswith(_B):
            stem = name.removesuffix(_B)
            layer, base = model.get_submodule(stem), held.pop(f"{stem}{_BASE}weight")
            change = tensor.float() @ held.pop(stem + _A).float() * layer.scaling["default"]
            change = change.T if layer.fan_in_fan_out else change
            yield f"{stem}.weight", _rounded(f"{stem}.weight", base + change, base.dtype)
        elif name.endswith((_A, f"{_BASE}weight")):
            held[name] = tensor
        else:
            yield name.replace(_BASE, "."), tensor


def without_adapters(forward: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """The base model's pass. At scale 0 the same modules run in the order that ZeRO 3 expects."""
    from peft.helpers import rescale_adapter_scale

    def base(*args: Any) -> Any:
        with rescale_adapter_scale(model, 0):
            return forward(*args)

    return base


def write_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """As `PeftModel.save_pretrained` lays it out, from tensors that ZeRO has gathered."""
    model.peft_config["default"].save_pretrained(folder)
    named = {f"base_model.model.{k.replace('.default.', '.')}": t for k, t in weights.items()}
    save_file(named, folder / WEIGHTS, {"format": "pt"})


def base_of(adapter: Path) -> str | None:
    """The model that a folder's adapter was trained on; None if it holds no adapter."""
    path = adapter / CONFIG
    return json.loads(path.read_text())["base_model_name_or_path"] if path.exists() else None


def merge_into(base: Any, adapter: Path, dtype: torch.dtype) -> Any:
    """A float32 base with a stored adapter merged in, as a model in `dtype`."""
    from peft import PeftModel

    model = PeftModel.from_pretrained(base, adapter)
    names = [f"{layer}.weight" for layer in adapted_layers(model.get_base_model())]
    model = model.merge_and_unload()
    for name in names:
        weight = model.get_parameter(name)
        weight.data = _rounded(name, weight.data, dtype)
    return model.to(dtype)


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """B A is mostly too small to move W to the next 16-bit value, so the nearest would be W.

    A layer draws the same numbers every time, so that all ranks and all saves agree.
    """
    return round_stochastically(weight, dtype, seed=zlib.crc32(name.encode()))


def _targets(model: Any, wanted: list[str]) -> dict[str, nn.Module]:
    """The head stays plain, since it is read in chunks."""
    linear = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings()
    }
    known = sorted({name.rpartition(".")[2] for name in linear})
    for target in wanted:
        if not any(name.endswith(f".{target}") for name in linear):
            raise UserError(
                f"No linear layer below the head is called {target}.{did_you_mean(target, known)} "
                f"Set model.lora_targets to some of: {', '.join(known)}."
            )
    ends = tuple(f".{target}" for target in wanted or known)
    return {name: module for name, module in linear.items() if name.endswith(ends)}
