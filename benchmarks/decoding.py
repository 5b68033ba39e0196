"""What a round of decoding costs the host: python -m benchmarks.decoding

The host's time is a round's whole time less the model's, so a tiny model shows it on any machine.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from glassloop import load_config
from glassloop.console import library_output_to
from glassloop.distributed import join_cluster
from glassloop.rollout.engines.base import Request, Sampling
from glassloop.rollout.engines.vllm_engine import VllmEngine

REQUESTS, ROUNDS, REPEATS = 512, 36, 3  # The timed rounds fill one block of the cache.
# Whether glassloop's shortcuts are on, and the stop texts.
WAYS = {
    "vLLM's own way": (False, ()),
    "With the shortcuts": (True, ()),
    "And a stop text": (True, ("</answer>",)),
    "And three": (True, ("</answer>", "\n\nQuestion:", "Observation")),
}


def write_model(tokenizer_name: str, folder: Path) -> LlamaConfig:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(**shape, num_attention_heads=1, vocab_size=len(tokenizer))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return config


def time_the_model(engine: VllmEngine) -> list[float]:
    """A list that gains the seconds of each call to the model or its sampler."""
    executor, seconds = engine.llm.llm_engine.engine_core.engine_core.model_executor, []
    call = executor.collective_rpc

    def timed(*args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        result = call(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return result

    executor.collective_rpc = timed
    return seconds


@contextmanager
def without_shortcuts(engine: VllmEngine) -> Iterator[None]:
    """Each shortcut is an attribute of an object, and hides the method of vLLM's class."""
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    owners = {"update_from_output": scheduler, "allocate_slots": scheduler.kv_cache_manager}
    shortcuts = {name: vars(owner).pop(name) for name, owner in owners.items()}
    yield
    for name, owner in owners.items():
        setattr(owner, name, shortcuts[name])


def use_scheduler(asynchronous: bool) -> None:
    """vLLM turns its asynchronous scheduler off on a CPU."""
    from vllm.platforms.cpu import CpuPlatform

    def update_config(config: Any, own: Any = CpuPlatform.check_and_update_config) -> None:
        own(config)
        config.scheduler_config.async_scheduling = asynchronous

    CpuPlatform.check_and_update_config = staticmethod(update_config)


def host_times(engine: VllmEngine, in_model: list[float], stops: tuple[str, ...]) -> list[float]:
    names = [str(number) for number in range(REQUESTS)]
    for number, name in enumerate(names):
        engine.submit(Request(name, [number + 1], Sampling(2 * ROUNDS, stop=stops), number))
    times, ended = [], set()
    for _ in range(ROUNDS):
        in_model.clear()
        started = time.perf_counter()
        ended |= {completion.id for completion in engine.poll()}
        times.append(time.perf_counter() - started - sum(in_model))
    engine.abort([name for name in names if name not in ended])
    return times[4:]  # the first rounds read the prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheduler", choices=["asynchronous", "plain"], default="asynchronous")
    args = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory() as folder, library_output_to(None):
        join_cluster()
        use_scheduler(asynchronous=args.scheduler == "asynchronous")
        model_config = write_model(args.tokenizer, Path(folder))
        settings = [f"model.name={folder}", f"rollout.prompts_per_step={REQUESTS // 8}"]
        config = load_config(None, [*settings, f"rollout.engine_args.max_num_seqs={REQUESTS}"])
        with closing(VllmEngine(config, model_config, torch.float32, 512)) as engine:
            in_model = time_the_model(engine)
            for _ in range(REPEATS):
                for name, (shortcuts, stops) in WAYS.items():
                    gc.collect()  # Otherwise one way would pay for another's garbage.
                    with nullcontext() if shortcuts else without_shortcuts(engine):
                        times[name] += host_times(engine, in_model, stops)
    print("| Decoding | The host's ms in a round | Ratio |\n|---|---|---|")
    first, *_ = means = [fmean(own) for own in times.values()]
    for name, mean in zip(WAYS, means, strict=True):
        print(f"| {name} | {1000 * mean:.1f} | {mean / first:.2f} |")


if __name__ == "__main__":
    main()
