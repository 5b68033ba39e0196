"""ZeRO sharding and the optimizer, through DeepSpeed. No other module imports DeepSpeed."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from glassloop.configs.schema import TrainConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.trainer.checkpoint.reshard import StoredShards
from glassloop.trainer.checkpoint.state import read_state

# Left alone, DeepSpeed may pick an accelerator that the rest of the run does not use.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed

# Without this private switch, start-up on a CPU compiles an all-reduce for over a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# DeepSpeed refuses float16 on a CPU without instructions for it, where torch is slow but right.
if not torch.cuda.is_available():
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

_TAG = "zero"
# A run has too few updates for the scale to grow into its range, so it starts high and falls.
_LOSS_SCALING = {"initial_scale_power": 20, "loss_scale_window": 100, "hysteresis": 1}
# Where DeepSpeed's optimizers keep a rank's master weights: ZeRO 1 and 2, 3, and 1 in bfloat16.
_MASTER_SHARDS = (
    "single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat_partition",
)  # fmt: skip
# Users cannot override these, since the loss's scaling and the optimizer rely on our values.
_FIXED_KEYS = {
    "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps",
    "managed_gradient_accumulation", "optimizer", "scheduler", "fp16", "bf16",
}  # fmt: skip


def deepspeed_config(config: TrainConfig, dtype: torch.dtype) -> dict[str, Any]:
    # Each pass allocates a bucket. On a CPU, a large one is new pages, which are slow to fill.
    bucket = 50_000_000 if torch.cuda.is_available() else 1_000_000
    zero: dict[str, Any] = {"stage": config.zero_stage, "reduce_bucket_size": bucket}
    several_gpus = torch.cuda.is_available() and os.environ.get("WORLD_SIZE", "1") != "1"
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    elif config.zero_stage == 2 and several_gpus:
        zero["overlap_comm"] = True  # ZeRO 2 reduces the gradient after every micro-batch.
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, **_LOSS_SCALING},
        # Both default to 16 bits, in which a small gradient vanishes beside a large one.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler.
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU before each pass.
    }
    return _merge(settings, config.deepspeed)


def check_overrides(config: TrainConfig) -> None:
    if fixed := sorted(_FIXED_KEYS & config.deepspeed.keys()):
        raise UserError(
            f"glassloop sets train.deepspeed.{fixed[0]} itself. Remove it, and use model.dtype, "
            "train.micro_batch_tokens, train.lr or train.schedule."
        )
    try:
        parsed = deepspeed.DeepSpeedConfig(deepspeed_config(config, torch.float32))
    except (ValueError, AssertionError, TypeError, AttributeError) as error:
        raise UserError(f"DeepSpeed refuses train.deepspeed. Correct this:\n{error}") from None
    if parsed.zero_optimization_stage != config.zero_stage:
        raise UserError("Set the stage with train.zero_stage, not in train.deepspeed.")
    # DeepSpeed checks the keys inside a section, but ignores an unknown one at the top.
    known = {value for value in vars(deepspeed.runtime.config).values() if isinstance(value, str)}
    for key in config.deepspeed:
        if key not in known and (hint := did_you_mean(key, known, 0.85)):
            raise UserError(f"DeepSpeed would ignore train.deepspeed.{key}.{hint}")


_engines: WeakSet[Any] = WeakSet()


def _initialize(**arguments: Any) -> Any:
    _engines.add(engine := deepspeed.initialize(**arguments)[0])
    return engine


@contextmanager
def releasing_models() -> Iterator[None]:
    """Destroy the engines that the block makes, since their hooks would keep each model alive."""
    earlier = WeakSet(_engines)
    try:
        yield
    finally:
        for engine in list(_engines - earlier):
            engine.destroy()
            for parameter in engine.module.parameters():  # ZeRO 1 in bfloat16 still holds these.
                parameter.data = parameter.new_empty(0)


class ZeroModel:
    """A module and its AdamW, sharded over the ranks. Every rank must make the same calls."""

    def __init__(self, module: nn.Module, config: TrainConfig, dtype: torch.dtype) -> None:
        parameters = [p for p in module.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]  # Under LoRA, the second is empty.
        self._partly_frozen = len(parameters) < len(list(module.parameters()))
        optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        settings = deepspeed_config(config, dtype)
        if config.zero_stage == 3:
            _shard(module, settings)
        if self._partly_frozen:
            module.register_state_dict_post_hook(_drop_frozen)
        self.engine = _initialize(model=module, optimizer=optimizer, config=settings)
        self.parameter_groups = len(optimizer.param_groups)
        self.scales_loss = dtype == torch.float16
        self._tried_scales: list[float] = []  # the loss scales at which this update has failed
        if self.scales_loss:  # An overflow at the lowest scale should only skip the update.
            self.engine.optimizer.loss_scaler.raise_error_at_min_scale = False

    def __call__(self, *args: Any) -> Any:
        return self.engine(*args)

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by. In float16 it doubles after 100 good updates."""
        return float(self.engine.optimizer.loss_scale) if self.scales_loss else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self.scales_loss:
            self.engine.optimizer.loss_scale = scale

    def lower_scale(self, loss: float) -> bool:
        """Call this after a gradient that was not finite. Return whether a retry could help."""
        if self._tried_scales[-1] > 1 and math.isfinite(loss):
            self.set_loss_scale(max(self._tried_scales[-1] / 4, 1))
            return True
        self.set_loss_scale(self._tried_scales[0])  # The scale was not the cause.
        self._tried_scales.clear()
        return False

    def expect_backward(self, last: bool) -> None:
        """Call this before each forward-backward pass. `last` marks the last one of an update."""
        self.engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor) -> None:
        """Accumulate this rank's share of the gradient. The factor undoes DeepSpeed's averaging."""
        self.engine.backward(loss * self.engine.dp_world_size, scale_wrt_gas=False)

    def step(self, lr: float) -> float | None:
        """Update the weights. Return the gradient's unclipped norm, or None if it is not finite."""
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        self._tried_scales.append(self.loss_scale)
        self.engine.step()
        if not self.engine.was_step_applied():
            return None
        self._tried_scales.clear()
        norm = float(self.engine.get_global_grad_norm())
        if not math.isfinite(norm):
            raise RuntimeError("DeepSpeed applied a gradient that is not finite.")
        return norm

    def weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Gather and yield each tensor that a saved model holds. A tied weight comes once."""
        sharded = self.engine.zero_optimization_partition_weights()
        if sharded:  # A forward-only pass leaves prefetches in flight, which cannot be gathered.
            self.engine.optimizer.empty_partition_cache()
        for name, parameter in module.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter], enabled=sharded):
                tensor = parameter.detach().clone() if sharded else parameter.detach()
            yield name, tensor
        yield from _stored_buffers(module)

    def master_weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights in float32, gathered from the optimizer's shards."""
        _link_shuffled_masters(self.engine.optimizer)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                yield name, deepspeed.utils.safe_get_full_fp32_param(parameter)
        if not self._partly_frozen:
            yield from _stored_buffers(module)

    def master_shards(self) -> list[Tensor]:
        """Return this rank's flat shards of the master weights. DeepSpeed has no public getter."""
        optimizer = self.engine.optimizer
        name = next(name for name in _MASTER_SHARDS if hasattr(optimizer, name))
        return [shard.detach() for shard in getattr(optimizer, name)]

    def save(self, folder: Path) -> list[Exception]:
        """Return this rank's failed writes. Raising one would leave the others at a barrier."""
        writer, failures = self.engine.checkpoint_engine, []

        def write(*args: Any, **options: Any) -> None:
            try:
                type(writer).save(writer, *args, **options)
            except Exception as error:
                failures.append(error)

        writer.save = write
        self.engine._copy_recovery_script = lambda _: None  # The checkpoint has a converted model.
        self.engine.save_checkpoint(
            str(folder), tag=_TAG, save_latest=False, exclude_frozen_parameters=self._partly_frozen
        )
        return failures

    def load(self, folder: Path) -> None:
        """Weights and moments come from the checkpoint; the settings stay the config's."""
        keys = "betas", "eps", "weight_decay"
        settings = [{key: g[key] for key in keys} for g in self.engine.optimizer.param_groups]
        try:
            stored = StoredShards(folder / _TAG, read_state(folder))
            if not stored.fit(self.engine):
                stored.reshard(self.engine, self.master_shards())
            elif self.engine.load_checkpoint(str(folder), _TAG, not self._partly_frozen)[0] is None:
                raise FileNotFoundError("DeepSpeed's files are missing")
        except Exception as error:  # A damaged file or another model can raise any type of error.
            raise UserError(
                f"Cannot resume from {folder}: {error!s:.300}\nUse the model and the settings "
                "that wrote it, as in its run's config.yaml, or another checkpoint."
            ) from None
        for group, own in zip(self.engine.optimizer.param_groups, settings, strict=True):
            group.update(own)
        self.engine.optimizer.clip_grad = self.engine.gradient_clipping()


def _shard(module: nn.Module, settings: dict[str, Any]) -> None:
    """Shard one weight at a time. `initialize` would first move them all to the device."""
    offload = settings["zero_optimization"].get("offload_param", {})
    deepspeed.zero.Init(
        module=module,
        dtype=next(module.parameters()).dtype,
        config_dict_or_path=settings,
        remote_device=offload.get("device"),
        pin_memory=offload.get("pin_memory", False),
    )
    for buffer in module.buffers():
        buffer.data = buffer.data.to(deepspeed.get_accelerator().current_device_name())


def _link_shuffled_masters(optimizer: Any) -> None:
    """`round_robin_gradients` reorders the weights, and DeepSpeed's getters would mix them up."""
    if getattr(optimizer, "round_robin_gradients", False):
        in_order, optimizer.bit16_groups = (
            optimizer.bit16_groups,
            optimizer.round_robin_bit16_groups,
        )
        optimizer._link_all_hp_params()
        optimizer.bit16_groups = in_order


def _drop_frozen(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """DeepSpeed would still save a frozen weight under its second name, as a tied head has."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state.pop(prefix + name, None)


def _stored_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """List the buffers that a saved model needs although they are untrained, as a router's bias."""
    stored = module.state_dict().keys()
    return [(name, buffer) for name, buffer in module.named_buffers() if name in stored]


class FrozenModel:
    """A module that is not trained. It is sharded at ZeRO 3, and otherwise whole on each rank."""

    def __init__(self, module: nn.Module, config: TrainConfig, offload: bool = False) -> None:
        first = next(module.parameters())
        self._module: Any = module.requires_grad_(False)
        self._device = first.device
        self.sharded = config.zero_stage == 3
        self._moves = offload and not self.sharded
        if self.sharded:
            settings = deepspeed_config(config, first.dtype)
            zero = settings["zero_optimization"]
            zero.pop("offload_optimizer", None)
            if offload:
                zero["offload_param"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
            _shard(module, settings)
            self._module = _initialize(model=module, config=settings)
        elif offload:
            module.to("cpu")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def to_device(self) -> None:
        if self._moves:
            self._module.to(self._device)

    def offload(self) -> None:
        if self._moves:
            self._module.to("cpu")

    def forget_gathered(self) -> None:
        """ZeRO 3 keeps small tensors whole between passes, and would miss a change of shards."""
        if self.sharded:
            self._module.optimizer.empty_partition_cache()


def shards(module: nn.Module) -> dict[str, Tensor]:
    """Return this rank's shard of each weight. ZeRO 3 keeps it in `ds_tensor`."""
    return {name: getattr(p, "ds_tensor", p).detach() for name, p in module.named_parameters()}


def _merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
