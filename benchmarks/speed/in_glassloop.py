"""A job in glassloop, with its default settings and all its monitoring."""

import json
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import glassloop
from benchmarks.speed import workloads
from benchmarks.speed.jobs import Recorder
from glassloop.metrics.reporter import Reporter
from glassloop.rollout.engines.base import Request
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.rollout.servers.requests import RequestQueue
from glassloop.trainer import loop


def fix_lengths(engine_class: Any, workload: workloads.Workload) -> None:
    """A random model's responses end only where the workload says."""
    submit, rows = engine_class.submit, {}

    def submit_fixed(engine: Any, request: Request) -> None:
        if "/" in request.id:  # group/repetition/turn; the start-up check's have no group
            group, repetition, *_ = request.id.split("/")
            row = rows.setdefault(group, len(rows))
            length = workload.length(row * workloads.SAMPLES + int(repetition))
            left = request.sampling.max_new_tokens - (workload.longest - length)
            sampling = replace(request.sampling, max_new_tokens=left, stop_ids=())
            request = replace(request, sampling=sampling)
        submit(engine, request)

    engine_class.submit = submit_fixed


def record_steps(recorder: Recorder) -> None:
    report, validate = Reporter.step, loop.validate

    def report_timed(self: Reporter, step: int, groups: Any, stats: Any, seconds: Any) -> None:
        report(self, step, groups, stats, seconds)
        tokens = sum(int(t.loss_mask.sum()) for group in groups for t in group.trajectories)
        recorder.step(tokens=tokens, **seconds)

    def begin(rollout: Any, updater: Any, reporter: Reporter, step: int) -> None:
        validate(rollout, updater, reporter, step)
        if step == 0:
            recorder.begin()

    Reporter.step, loop.validate = report_timed, begin


def main() -> None:
    recorder = Recorder()
    job, workload = recorder.job, recorder.job.workload
    settings = {
        "model.name": str(recorder.models / "student"),
        "data": {"train": str(recorder.folder / "rows.jsonl"), "shuffle": False},
        "rollout.engine": "vllm",
        "rollout.prompts_per_step": workload.prompts,
        "rollout.samples_per_prompt": workloads.SAMPLES,
        "rollout.max_new_tokens": workload.longest,
        "train.steps": job.steps,
        "run.dir": str(recorder.folder / "run"),
        "run.wandb": "offline" if find_spec("wandb") else "off",
    }
    if workload.teacher:
        settings["teacher.model"] = str(recorder.models / "teacher")
        settings["objective"] = {"policy_weight": 0, "distill_weight": 1}
    else:
        settings["reward.name"] = f"{workloads.__file__}:reward"
    if workload.turns > 1:
        settings["rollout.env"] = f"{workloads.__file__}:SlowTool"
        settings["rollout.max_turns"] = workload.turns
    for engine_class in (VllmEngine, RequestQueue):
        fix_lengths(engine_class, workload)
    record_steps(recorder)
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    overrides += [f"{key}={value}" for key, value in job.settings.items()]
    glassloop.train(glassloop.load_config(None, overrides))
    recorder.finish()


if __name__ == "__main__":
    main()
