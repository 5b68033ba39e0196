"""LoRA. Only this module and adapter.py import peft, and only for a run that has adapters."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glassloop.configs.schema import Config
from glassloop.errors import UserError, did_you_mean
from glassloop.trainer.model.adapter import read_weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE, _A, _B = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"

Named = Iterable[tuple[str, Tensor]]


def add_adapters(model: Any, config: Config) -> None:
    """Add adapters in place and freeze the rest. All ranks and an EMA teacher start identically."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = _targets(model, config.model.lora_targets)
    if stored := read_weights(config.model.adapter) if config.model.adapter else {}:
        layers = {name: layer for name, layer in layers.items() if name + _B in stored}
        _check_fit(stored, layers, config.model.lora_rank)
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
    for name, tensor in stored.items():
        model.get_parameter(name).data.copy_(tensor)
    if model.dtype.itemsize == 2:
        for name in layers:
            _add_before_rounding(model.get_submodule(name))
    settings.base_model_name_or_path = str(base.resolve()) if base.is_dir() else config.model.name
    model.eval()


def _check_fit(stored: dict[str, Tensor], layers: dict[str, Any], rank: int) -> None:
    shapes: dict[str, tuple[int, int]] = {}
    for name, layer in layers.items():
        outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        shapes |= {name + _A: (rank, inputs), name + _B: (outputs, rank)}
    for name in sorted({*stored, *shapes}):
        if name not in stored or stored[name].shape != shapes.get(name):
            raise UserError(
                f"model.adapter does not fit the linear layers below the head of model.name, at "
                f"{name.rpartition('.lora_')[0]}. Set model.name to the model that it was trained "
                "on. If it adapts the head or a tower, merge it into that model with peft."
            )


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
    """Computes x W + extra for a frozen W. Autograd's view of W would defeat ZeRO 3's release."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, extra: Tensor, conv1d: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.conv1d = conv1d
        matrix = weight if conv1d else weight.T
        return torch.addmm(extra.flatten(0, -2), inputs.flatten(0, -2), matrix).view_as(extra)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (weight,), (grad,) = ctx.saved_tensors, grads
        d_inputs = grad @ (weight.T if ctx.conv1d else weight) if ctx.needs_input_grad[0] else None
        return d_inputs, None, grad, None


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B))


def adapted_layers(model: Any) -> list[str]:
    return [name.removesuffix(_B) for name, _ in model.named_parameters() if name.endswith(_B)]


def merged(model: Any, weights: Named) -> Iterator[tuple[str, Tensor]]:
    """Yield the plain model's weights, with each adapted one as W + scale B A, rounded once.

    peft's merge works in place, and undoing it in 16 bits would corrupt the base weights.
    """
    held: dict[str, Tensor] = {}
    for name, tensor in weights:
        if name.endswith(_B):
            stem = name.removesuffix(_B)
            layer, base = model.get_submodule(stem), held.pop(f"{stem}{_BASE}weight")
            change = tensor.float() @ held.pop(stem + _A).float() * layer.scaling["default"]
            change = change.T if layer.fan_in_fan_out else change
            name = f"{stem}.weight"
            yield name, round_stochastically(base + change, base.dtype, name)
        elif name.endswith((_A, f"{_BASE}weight")):
            held[name] = tensor
        else:
            yield name.replace(_BASE, "."), tensor


def without_adapters(forward: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """Run the base model by scaling the adapters to 0, since ZeRO 3 expects every module to run."""

    def base(*args: Any) -> Any:
        with switched_off(model):
            return forward(*args)

    return base


def switched_off(model: Any) -> AbstractContextManager[None]:
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0)


def write_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """Write gathered adapter weights in the layout of `PeftModel.save_pretrained`."""
    model.peft_config["default"].save_pretrained(folder)
    named = {f"base_model.model.{k.replace('.default.', '.')}": t for k, t in weights.items()}
    save_file(named, folder / WEIGHTS, {"format": "pt"})


def base_of(adapter: Path) -> str | None:
    """Name the model that a folder's adapter was trained on, or return None if it has none."""
    path = adapter / CONFIG
    return json.loads(path.read_text())["base_model_name_or_path"] if path.exists() else None


def merge_into(base: Any, adapter: Path, dtype: torch.dtype) -> Any:
    """Merge a stored adapter into a float32 base model, and return the result in `dtype`."""
    from peft import PeftModel

    model = PeftModel.from_pretrained(base, adapter)
    names = [f"{layer}.weight" for layer in adapted_layers(model.get_base_model())]
    model = model.merge_and_unload()
    for name in names:
        weight = model.get_parameter(name)
        weight.data = round_stochastically(weight.data, dtype, name)
    return model.to(dtype)


def round_stochastically(exact: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round each value up or down, with the odds that keep its expected value.

    B A is mostly under half the gap between two 16-bit values, so rounding to the nearest would
    give W again. The weight's name seeds the draws, so that all ranks and all saves agree.
    """
    nearest = exact.to(dtype)
    if exact.dtype == dtype:
        return nearest
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(exact.device).manual_seed(zlib.crc32(name.encode()))
    draw = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draw.mul_((other - nearest).abs_()) < error.abs_(), other, nearest)


def _targets(model: Any, wanted: list[str]) -> dict[str, nn.Module]:
    """Find the layers that get an adapter. The head gets none, since it is computed in chunks.

    Neither does a tower, whose weights are not parameters.
    """
    linear = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and isinstance(module.weight, nn.Parameter)
        and module is not model.get_output_embeddings()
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
