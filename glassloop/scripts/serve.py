"""Start a vLLM server for teacher.url, or with --rollout for rollout.servers.

If VLLM_API_KEY is set, clients must send that key to sample or score.
"""

import json
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from glassloop.configs.schema import ModelConfig
from glassloop.dependencies import fix_for
from glassloop.errors import UserError
from glassloop.rollout.engines.vllm_client import LOCAL_URL

_SERVING = "glassloop.rollout.serving"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument(
        "--rollout", action="store_true", help="sample for a run, and take its new weights"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine alone")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="with --rollout, the run's model.dtype (default: auto)",
    )
    parser.add_argument(
        "--top-k", type=int, default=100, help="the largest objective.top_k to allow (default: 100)"
    )
    parser.add_argument(
        "--vllm", default="", help="further arguments, as in --vllm='--tensor-parallel-size 2'"
    )


def run(args: Namespace) -> None:
    if not find_spec("vllm"):
        raise UserError(f"vLLM is not installed. {fix_for('vllm')}")
    import torch

    from glassloop.trainer.model.logprob_model import compute_dtype

    on_gpu = torch.cuda.is_available()
    command = ["--model", args.model, "--host", args.host, "--port", str(args.port)]
    dtype = args.dtype  # A teacher on a GPU keeps its own, unless one is given.
    if args.rollout or not on_gpu:
        model = ModelConfig(name=args.model, dtype=dtype)
        device = torch.device("cuda" if on_gpu else "cpu")
        dtype = str(compute_dtype(model, device)).removeprefix("torch.")
    if dtype == "float32":  # Triton's products would otherwise keep only 10 bits.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    command += ["--max-logprobs", str(args.top_k), "--dtype", dtype]
    command += ["--generation-config", "vllm", "--language-model-only"]
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not on_gpu:  # Use the training engine's CPU settings.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        # Otherwise even a single worker gets a process of its own, which each round must wake.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each wants a NUMA node
        command += ["--enforce-eager", "--no-enable-chunked-prefill"]
        command += ["--kv-cache-memory-bytes", str(1 << 30)]
    if args.rollout:
        command += _rollout_arguments(args, on_gpu)
    from glassloop.rollout.serving.main import serve

    serve(command + shlex.split(args.vllm))


def _rollout_arguments(args: Namespace, on_gpu: bool) -> list[str]:
    from glassloop.rollout.engines.vllm_cpu import CPU_BLOCK

    if args.host == "0.0.0.0" or not LOCAL_URL.match(f"http://{args.host}"):
        print(
            f"glassloop: warning: anyone who reaches {args.host}:{args.port} can pause this server "
            "and replace its weights, since vLLM's control routes take no key.",
            file=sys.stderr,
        )
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # This turns on the routes for a weight sync.
    settings = {
        "logprobs-mode": "processed_logprobs",  # after temperature, as the trainer's are
        "config-format": "hf",
        "load-format": "hf",
        "max-model-len": "auto",  # the model's own, or what the cache has room for
        "weight-transfer-config": json.dumps({"backend": "checked_nccl" if on_gpu else "gloo"}),
        "worker-extension-cls": f"{_SERVING}.worker.Extension",
        "scheduler-cls": "glassloop.rollout.engines.vllm_rounds.make_scheduler",
        "middleware": f"{_SERVING}.lease.Lease",
    }
    # On a GPU, scoring given tokens needs memory that vLLM does not set aside.
    settings |= {"gpu-memory-utilization": "0.85"} if on_gpu else {"block-size": str(CPU_BLOCK)}
    flags = ["--enable-scale-out", "--disable-uvicorn-access-log", "--disable-log-stats"]
    return flags + [word for name, value in settings.items() for word in (f"--{name}", value)]
