"""The last whole step: saving it, and ending the run on it."""

import logging
from dataclasses import replace
from typing import Any, NoReturn

from glassloop.clock import Clock
from glassloop.errors import Halt, UserError
from glassloop.rollout.collect import Collector, stored_rollouts
from glassloop.rollout.engines.vllm_client import ServerError
from glassloop.trainer.checkpoint.folder import prune_checkpoints
from glassloop.trainer.checkpoint.signals import Signalled
from glassloop.trainer.checkpoint.store import save_checkpoint
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.setup import Run

log = logging.getLogger(__name__)

UNWRITTEN = 20  # files and lines that may wait for a full disk, before the run ends


class Checkpointer:
    def __init__(self, run: Run, policy: Policy, collector: Collector) -> None:
        self._run, self._policy, self._collector = run, policy, collector
        self.state = replace(run.inputs.start, fixed=run.inputs.fixed | policy.fixed)
        self._rollouts = collector.unfinished()
        checkpoint = run.inputs.checkpoint
        own = checkpoint and checkpoint.parent.resolve() == (run.folder / "checkpoints").resolve()
        self._saved = self.state.step if own else None

    def stepped(self, step: int, facts: dict[str, Any]) -> None:
        """Noted now, since a halt finds the sampler somewhere in the next step."""
        nonfinite = self.state.nonfinite + bool(facts["nonfinite_updates"])
        self._rollouts = self._collector.unfinished()
        self.state = replace(
            self.state,
            step=step,
            data_position=self._run.order.position,
            carried=self._collector.carried,
            nonfinite=0 if facts["grad_norm"] else nonfinite,
            validated=False,
        )

    def validated(self) -> None:
        self.state = replace(self.state, validated=True)

    def halt_if_needed(self) -> None:
        run = self._run
        run.cluster.gather_or_raise(lambda: run.reporter.check_written(UNWRITTEN))
        run.cluster.gather_or_raise(run.signals.check)
        if self.state.nonfinite >= run.config.train.max_nonfinite_steps:
            raise Halt(
                f"The gradient was not finite for {self.state.nonfinite} steps in a row, which "
                "changed no weight. Look for huge rewards, lower train.lr, or go back to an "
                "earlier checkpoint. train.max_nonfinite_steps sets the number."
            )
        if run.config.run.stop_on_critical:
            run.reporter.flush()
            if rules := run.cluster.gather(run.reporter.critical)[0]:
                raise Halt(
                    f"run.stop_on_critical stopped the run, for {' and '.join(rules)}. "
                    f"`glassloop diagnose {run.folder}` says what to change."
                )

    def save(self, prune: bool = True) -> None:
        run, state, clock = self._run, self.state, Clock(self._run.cluster)
        if state.step == self._saved:
            return
        run.reporter.flush()
        run.cluster.gather_or_raise(run.reporter.check_written)  # never ahead of the metrics
        with clock("save_checkpoint"):
            rollouts = stored_rollouts(run.cluster, self._rollouts)
            save_checkpoint(self._policy, run.inputs.chat.tokenizer, state, run.folder, rollouts)
            if prune and run.cluster.rank == 0:
                prune_checkpoints(run.folder, run.config.train.keep_checkpoints)
        self._saved = state.step
        run.reporter.timing(state.step, clock.seconds)

    def end(self, halt: Halt) -> NoReturn:
        self.save(prune=isinstance(halt, Signalled))  # after a fault, an older one may be wanted
        note = (
            f"Step {self.state.step} is saved. The same command goes on from it, with "
            f"run.dir={self._run.folder} run.resume=true."
        )
        if isinstance(halt, Signalled):
            log.info(note)
            raise halt.as_exit() from None
        wait = " teacher.retry_for_s sets the wait for a server." * isinstance(halt, ServerError)
        raise UserError(f"{halt}\n{note}{wait}") from None
