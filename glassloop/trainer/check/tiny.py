"""The run that is checked when there is no config: two tiny random models, made on the spot."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from glassloop.configs.loader import load_config
from glassloop.configs.schema import Config
from glassloop.errors import UserError

# The plain computation in `training.py` is written for these, so a user cannot change them.
FIXED = [
    "data={train: basics}",
    "objective={distill_weight: 1, beta: 1, importance: none}",
    "rollout={max_new_tokens: 96, temperature: 0.7}",
    # With so large an epsilon, AdamW's first update tells the gradient's size, not just its sign.
    "train={lr: 1, eps: 1, max_grad_norm: 0}",
]
# Small enough that an update has several micro-batches, and each of those several chunks.
DEFAULTS = ["train={micro_batch_tokens: 512, head_chunk_tokens: 128}"]
# The starts of the keys that a user can change. They decide how a step is computed, but not what.
CHANGEABLE = (
    "model.dtype", "model.lora_", "rollout.engine", "rollout.sleep", "rollout.sync_weights",
    "rollout.tensor_parallel", "rollout.gpu_memory_utilization", "sandbox.", "teacher.offload",
    "train.compile", "train.deepspeed", "train.fast_path", "train.gradient_checkpointing",
    "train.head_chunk_tokens", "train.micro_batch_tokens", "train.offload_optimizer",
    "train.zero_stage", "run.dir",
)  # fmt: skip


def tiny_config(overrides: Sequence[str]) -> Config:
    own = ["model.name=student", "teacher.model=teacher", *FIXED, *DEFAULTS]
    config, unchanged = load_config(None, [*own, *overrides]), load_config(None, own).model_dump()
    for section, values in config.model_dump().items():
        for name, value in values.items():
            key = f"{section}.{name}"
            if value != unchanged[section][name] and not key.startswith(CHANGEABLE):
                raise UserError(
                    f"Without a config, check has a model and a task of its own, so {key} would "
                    "have no effect. Remove it, or name a config first: glassloop check CONFIG ..."
                )
    rollout = config.rollout
    if rollout.sync_weights:  # carry-over and sleep are refused without it
        rollout.carry_over = True
        rollout.sleep = rollout.sleep or "sleep" not in rollout.model_fields_set
    return config


def use_models(config: Config, folder: Path) -> None:
    config.model.name, config.teacher.model = str(folder / "student"), str(folder / "teacher")


def write_models(folder: Path) -> None:
    """Llamas with a tied head and grouped keys, as most small models have, and a token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    config = LlamaConfig(
        vocab_size=320,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.08,  # large enough that the context matters
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    for seed, name in enumerate(("student", "teacher")):
        torch.manual_seed(seed)
        # Rounded once, so that the plain computation starts from the same weights in any precision.
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
