"""Reaching the machine's GPUs, which conftest.py hides from the tests' own process."""

import os
import subprocess
import sys
from functools import cache

import pytest

from glassloop.rollout.engines.base import vllm_lacks_its_gpu


def environment():
    """For a process that sees the cards, and belongs to no cluster that a test has joined."""
    own = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"):
        own.pop(name, None)
    visible = os.environ["TESTS_VISIBLE_DEVICES"]
    return own if visible == "all" else own | {"CUDA_VISIBLE_DEVICES": visible}


@cache
def count_gpus():
    code = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    return int(subprocess.check_output([sys.executable, "-c", code], env=environment()))


def need_cpu_vllm():
    if vllm_lacks_its_gpu():
        pytest.skip("this build of vLLM cannot run on a CPU; the tests marked `gpu` run it")


def on_gpu(*arguments, status=0):
    """Runs Python with these arguments, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment(), timeout=1200
    )
    assert result.returncode == status, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout
