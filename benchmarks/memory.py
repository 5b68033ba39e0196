"""The figures of docs/scaling.md: torchrun --nproc-per-node 2 -m benchmarks.memory

It counts the bytes of real tensors in bfloat16, on any device, and works out whole runs from them.
"""

import gc
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from glassloop.configs.schema import TrainConfig
from glassloop.console import library_output_to
from glassloop.distributed import join_cluster
from glassloop.trainer.model.zero import ZeroModel

GIB, CARD, VOCABULARY = 2**30, 80, 151936


class Plan(NamedTuple):
    shape: tuple[int, int, int, int, int]  # layers, width, MLP, heads, key-value heads
    tied: bool
    gpus: int
    stage: int
    checkpointing: bool
    tensor_parallel: int
    engine_share: float


PLANS = {
    "1.5B": Plan((28, 1536, 8960, 12, 2), True, 1, 2, False, 1, 0.3),
    "8B": Plan((36, 4096, 12288, 32, 8), False, 8, 2, True, 1, 0.4),
    "32B": Plan((64, 5120, 25600, 64, 8), False, 16, 3, True, 4, 0.35),
}


def build(shape: tuple[int, ...], vocabulary: int, tied: bool = True) -> Any:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    sizes = dict(zip((*names, "num_key_value_heads"), shape, strict=True))
    config = Qwen3Config(**sizes, head_dim=128, vocab_size=vocabulary, tie_word_embeddings=tied)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def storages(tensors: Any) -> dict[int, int]:
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def live_bytes() -> int:
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    grads = [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    return sum(storages(tensors + grads).values())


def state_per_weight(stage: int, device: torch.device, kept: list[ZeroModel]) -> float:
    """Between two micro-batches of the second step, less DeepSpeed's buckets of a fixed size."""
    before, model = live_bytes(), build((8, 256, 1024, 2, 1), 4096).to(device)
    weights, ids = model.num_parameters(), torch.arange(8, device=device)[None]
    buckets = {"zero_optimization": {"reduce_bucket_size": 1000}}
    zero = ZeroModel(model, TrainConfig(zero_stage=stage, deepspeed=buckets), torch.bfloat16)
    kept.append(zero)  # freed during a later count, it would be taken off that one
    for last in (True, False):
        zero.expect_backward(last)
        zero.backward(zero(ids).logits.float().square().mean())
        if last:
            zero.step(1e-6)
    return (live_bytes() - before) / weights


def kept_per_token(shape: tuple[int, ...]) -> float:
    """What one layer keeps for the backward pass."""
    model, kept, tokens = build((1, *shape[1:]), 64).model, [], 32
    layer, states = model.layers[0], model.embed_tokens(torch.arange(tokens)[None])
    positions = model.rotary_emb(states, torch.arange(tokens)[None])
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(states, position_embeddings=positions)
    weights = storages(model.parameters())
    return sum(size for key, size in storages(kept).items() if key not in weights) / tokens


def state_formula(stage: int, ranks: int) -> float:
    """Weights take 2 bytes, their gradient 4, and AdamW with its master weights 12.

    ZeRO 1 keeps the gradient in bfloat16 too.
    """
    return {1: 8 + 12 / ranks, 2: 2 + 16 / ranks, 3: 18 / ranks}[stage]


def worked_out(plan: Plan, kept: float) -> list[str]:
    with torch.device("meta"):
        weights = build(plan.shape, VOCABULARY, plan.tied).num_parameters()
    (layers, width, *_, kv_heads), usual = plan.shape, TrainConfig()
    state = weights * state_formula(plan.stage, plan.gpus) / GIB
    per_token = kept + layers * width * 2 if plan.checkpointing else kept * layers
    # A chunk's logits, log-probs and gradient, and the head's own gradient, in float32.
    head = 4 * VOCABULARY * (3 * usual.head_chunk_tokens + width)
    passing = (per_token * usual.micro_batch_tokens + head) / GIB
    engine, copy = CARD * plan.engine_share, 2 * weights / plan.tensor_parallel / GIB
    cached = (engine - copy) * GIB / (4 * layers * kv_heads * 128 / plan.tensor_parallel)
    cells = [f"{value:.1f}" for value in (state, passing, engine, state + passing + engine)]
    return [*cells, f"{cached / 1000:.0f},000", f"{weights * 18 / GIB:.0f}"]


if __name__ == "__main__":
    cluster = join_cluster()
    with library_output_to(None):
        models: list[ZeroModel] = []
        states = {stage: state_per_weight(stage, cluster.device, models) for stage in (1, 2, 3)}
    if cluster.rank == 0:
        for stage, found in states.items():
            print(
                f"ZeRO {stage}: {found:.1f} bytes, {state_formula(stage, cluster.size)} by formula"
            )
        for name, plan in PLANS.items():
            kept = kept_per_token(plan.shape)
            print(f"| {name} | {kept / 1024:.0f} KiB | {' | '.join(worked_out(plan, kept))} |")
