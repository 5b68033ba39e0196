"""A job in TRL: GRPOTrainer, or DistillationTrainer where there is a teacher."""

import json
import time
from copy import copy
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.speed import peer
from benchmarks.speed.jobs import Recorder
from benchmarks.speed.workloads import SAMPLES, Workload, reward


class Timer(TrainerCallback):
    """TRL's own step time leaves out the optimizer, so the steps are timed from outside."""

    def __init__(self, recorder: Recorder, trainer: Any) -> None:
        self._recorder, self._generate, self._step = recorder, trainer._generate_single_turn, {}
        trainer._generate_single_turn = self._timed

    def _timed(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        found = self._generate(*args, **kwargs)
        responses = found[0] if isinstance(found, tuple) else found
        self._step = {"gen": time.perf_counter() - started, "tokens": sum(map(len, responses))}
        return found

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recorder.begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._recorder.step(**self._step)


def fix_lengths(llm: Any, workload: Workload) -> None:
    """A random model's responses end only where the workload says."""
    generate = llm.generate

    def generate_fixed(prompts: list[Any], sampling_params: Any, **kwargs: Any) -> Any:
        each = [copy(sampling_params) for _ in prompts]
        for params, length in zip(each, workload.lengths, strict=True):
            params.max_tokens, params.ignore_eos = length, True
            params.stop_token_ids = []
        return generate(prompts, sampling_params=each, **kwargs)

    llm.generate = generate_fixed


def rewards(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [reward(*pair, {}) for pair in zip(completions, answer, strict=True)]


def main() -> None:
    recorder = Recorder()
    job, workload = recorder.job, recorder.job.workload
    engine, micro_batch = job.settings["engine"], job.settings["micro_batch"]
    student, samples = str(recorder.models / "student"), workload.prompts * SAMPLES
    longest = workload.prompt_tokens + workload.longest
    settings = peer.settings(engine, student, longest, samples) | {
        "output_dir": str(recorder.folder / "run"),
        "max_steps": job.steps,
        "max_completion_length": workload.longest,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "shuffle_dataset": False,
        "gradient_checkpointing": job.settings["checkpointing"],
        "generation_kwargs": (
            {"detokenize": False} if engine == "vllm" else {"min_new_tokens": workload.longest}
        ),
    }
    import trl

    rows = [json.loads(line) for line in (recorder.folder / "rows.jsonl").read_text().splitlines()]
    if workload.teacher:  # it has no groups, so each prompt is listed once for each sample
        config = trl.DistillationConfig(
            **settings, beta=0.5, teacher_model_init_kwargs=dict(settings["model_init_kwargs"])
        )
        data = Dataset.from_list([row for row in rows for _ in range(SAMPLES)])
        trainer = trl.DistillationTrainer(
            student, teacher_model=str(recorder.models / "teacher"), args=config, train_dataset=data
        )
    else:  # its importance correction costs a further pass, so it goes without
        config = trl.GRPOConfig(
            **settings, num_generations=SAMPLES, vllm_importance_sampling_correction=False
        )
        trainer = trl.GRPOTrainer(student, rewards, config, Dataset.from_list(rows))
    if engine == "vllm":
        fix_lengths(trainer.vllm_generation.llm, workload)
    trainer.add_callback(Timer(recorder, trainer))
    trainer.train()
    recorder.finish()


if __name__ == "__main__":
    main()
