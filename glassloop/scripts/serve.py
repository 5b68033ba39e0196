"""Start a vLLM server for teacher.url. If VLLM_API_KEY is set, clients must send that key."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from glassloop.dependencies import fix_for
from glassloop.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine alone")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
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

    # Run the module behind `vllm serve`, since that command fails with the CPU build.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", args.model]
    command += ["--host", args.host, "--port", str(args.port), "--max-logprobs", str(args.top_k)]
    command += ["--generation-config", "vllm", "--language-model-only"]
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not torch.cuda.is_available():  # Use the training engine's CPU settings.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        command += ["--dtype", "float32", "--enforce-eager", "--no-enable-chunked-prefill"]
        command += ["--kv-cache-memory-bytes", str(1 << 30)]
    os.execv(sys.executable, command + shlex.split(args.vllm))
