"""Which checks run, in what order, and what each one advises when it fails."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.errors import UserError
from glassloop.trainer.check import engine, machine, training
from glassloop.trainer.check.memory import measure
from glassloop.trainer.check.trial import Trial, Verdict
from glassloop.trainer.check.worst_step import WorstStep
from glassloop.trainer.checkpoint.shortage import explaining_shortages
from glassloop.trainer.checkpoint.watchdog import watching_peers
from glassloop.trainer.preflight import Preflight, preflight
from glassloop.trainer.setup import load_models, started

_OTHER_ENGINE = "rollout.engine=transformers"
ADVICE = {
    "collectives": "Set NCCL_P2P_DISABLE=1, or name the interface in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME.",
    "sandbox": "Only the code reward and the python environment need it.",
    "start": f"Try rollout.sleep=false, train.compile=false or {_OTHER_ENGINE}.",
    "gradient": "Try train.compile=false, then train.fast_path=false, then another model.dtype.",
    "sync": f"Set rollout.sync_weights=true, remove any engine_args, or set {_OTHER_ENGINE}.",
    "abort": "Set rollout.carry_over=false, or rollout.engine_args.async_scheduling=false.",
    "sleep": "Set rollout.sleep=false.",
    "checkpoint": "Try another train.zero_stage, and a run.dir on another disk.",
}
_ANY_PHASE = f"Try train.compile=false, train.fast_path=false or {_OTHER_ENGINE}."


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


class _Stopped(UserError):
    """A check raised an error, after which nothing about the run can be trusted."""


class Checklist:
    """Every rank makes the same calls. `tell` gets each result, and whether an error ended it."""

    def __init__(self, cluster: Cluster, folder: Path, tell: Callable[[Check, bool], None]) -> None:
        self._cluster, self._folder, self._tell = cluster, folder, tell

    def run(self, config: Config, tiny: bool) -> None:
        """A mistake in the config is raised, as it is in training. Any other fault is a result."""
        config = self._config = config.model_copy(deep=True)
        config.run.dir, config.run.resume = str(self._folder / "run"), False
        cluster = self._cluster
        with suppress(_Stopped), preflight(config, True) as checked, ExitStack() as stack:
            self._check("device", partial(machine.check_device, cluster))
            self._check("collectives", partial(machine.check_collectives, cluster))
            if tiny:  # a config that needs the sandbox has tried it already
                self._check("sandbox", partial(machine.check_sandbox, config.sandbox, cluster))
            self._check("start", partial(measure, cluster, partial(self._start, checked, stack)))
            if tiny:
                self._check_tiny_run()
            else:
                self._check_worst_step()

    def _start(self, checked: Preflight, stack: ExitStack) -> str:
        config, folder, running = stack.enter_context(started(checked))
        stack.enter_context(watching_peers(self._cluster))
        self._trial = Trial(checked.task, folder, running, load_models(config, checked, running))
        return (
            f"{checked.engine} samples in {config.model.dtype}, and ZeRO "
            f"{config.train.zero_stage} trains on the {self._trial.policy.route_note}."
        )

    def _check_tiny_run(self) -> None:
        trial, rollout = self._trial, self._config.rollout
        self._check("gradient", partial(training.check_gradient, trial))
        # These two compare the engine with the trainer too, so they need a sync that works.
        if self._check("sync", partial(engine.check_sync, trial)):
            self._check("abort", partial(engine.check_abort, trial))
            if rollout.sleep:
                self._check("sleep", partial(engine.check_sync, trial, asleep=True))
        self._check("checkpoint", partial(training.check_checkpoint, trial))

    def _check_worst_step(self) -> None:
        trial, train = self._trial, self._trial.config.train
        train.lr, train.warmup_steps, train.schedule = 1e-4, 0, "constant"
        self._check("sync", partial(engine.check_sync, trial, asleep=self._config.rollout.sleep))
        step = WorstStep(trial)
        phases = {"worst_sampling": step.sample}
        if trial.task.completions == "teacher":
            phases["worst_teacher_sampling"] = step.sample_from_teacher
        phases |= {"worst_update": step.update, "worst_sync": step.sync}
        if train.save_every or train.save_every_minutes:
            phases["worst_save"] = step.save
        for name, phase in phases.items():
            self._check(name, partial(measure, self._cluster, phase))

    def _check(self, name: str, check: Callable[[], Verdict]) -> bool:
        advice = ADVICE.get(name, _ANY_PHASE if name.startswith("worst") else "")
        try:
            with explaining_shortages(self._config):
                ok, detail = check()
        except Exception as error:
            traceback.print_exc()  # to the log
            explained = isinstance(error, UserError)  # its message names the fix
            detail = (
                str(error) if explained else f"{type(error).__name__}: {error!s:.600}\n{advice}"
            )
            self._tell(Check(name, False, detail.strip()), True)
            raise _Stopped from None
        self._tell(Check(name, ok, detail if ok else f"{detail} {advice}".strip()), False)
        return ok
