"""TRL with glassloop's precision, optimizer and ZeRO stage, and its own fastest settings."""

import os
import socket
from typing import Any

import torch

from glassloop.configs.schema import TrainConfig


def settings(engine: str, model: str, longest: int, samples: int) -> dict[str, Any]:
    """Arguments for any of TRL's configs. Call it before importing TRL."""
    on_gpu = torch.cuda.is_available()
    with socket.socket() as free:  # TRL needs a launcher's variables for DeepSpeed and vLLM
        free.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", VLLM_NO_USAGE_STATS="1")
    # This import also spares DeepSpeed a minute of compiling.
    from glassloop.trainer.model.zero import deepspeed_config

    ours = deepspeed_config(TrainConfig(), torch.float32)["zero_optimization"]

    if engine == "vllm" and not on_gpu:
        _make_vllm_work_on_a_cpu(model, longest, samples)
    return {
        "use_vllm": engine == "vllm",
        "vllm_max_model_length": longest,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"},
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,  # padding only adds work here
        "optim": "adamw_torch_fused",
        "lr_scheduler_type": "constant",
        "deepspeed": {
            "zero_optimization": {"stage": 2, "reduce_bucket_size": ours["reduce_bucket_size"]},
            "bf16": {"enabled": on_gpu},
            "gradient_clipping": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
        },
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _make_vllm_work_on_a_cpu(model: str, longest: int, samples: int) -> None:
    """Unaided, TRL's weight sync fails there. It gets glassloop's remedy, and all its tuning."""
    import vllm
    from transformers import AutoConfig

    from glassloop.rollout.engines.vllm_cpu import prepare_for_cpu, unpack

    args = prepare_for_cpu(AutoConfig.from_pretrained(model), torch.float32, longest, samples)
    del args["enable_chunked_prefill"]  # TRL's requests have no seeds, so it may keep that
    start = vllm.LLM.__init__

    def load_unpacked(target: Any) -> None:
        load = target.load_weights
        target.load_weights = lambda weights: unpack(target) or load(weights)

    def start_for_cpu(llm: Any, *given: Any, **named: Any) -> None:
        # Left to choose, vLLM samples a float32 model in bfloat16, which most CPUs only emulate.
        start(llm, *given, **{"dtype": "float32", **args, **named})
        llm.apply_model(load_unpacked)

    vllm.LLM.__init__ = start_for_cpu
