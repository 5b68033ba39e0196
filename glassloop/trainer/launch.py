"""The Python entry points. The inputs are checked first, so that a mistake costs no start-up."""

from contextlib import nullcontext
from pathlib import Path

from glassloop.configs.schema import Config
from glassloop.console import library_output_to
from glassloop.trainer.checkpoint.shortage import explaining_shortages
from glassloop.trainer.preflight import open_inputs


def train(config: Config) -> Path:
    """Train as the config says, and return the run's folder."""
    return _launch(config, training=True)


def evaluate(config: Config) -> Path:
    """Run validation alone, and return the run's folder."""
    return _launch(config, training=False)


def _launch(config: Config, training: bool) -> Path:
    with explaining_shortages(config), open_inputs(config, training) as inputs:
        with library_output_to(None):
            from glassloop.trainer import loop
            from glassloop.trainer.checkpoint.watchdog import watching_peers
            from glassloop.trainer.setup import open_run, recording, start_policy

        with open_run(config, inputs) as run:
            compares = config.teacher.kind in ("local", "served")
            with watching_peers(run.cluster):
                policy = start_policy(run) if training or compares else None
            signals = run.signals.deferred() if training else nullcontext()
            with signals, recording(run), watching_peers(run.cluster):
                if training and policy:
                    loop.train(run, policy)
                else:
                    loop.validate(run, policy, 0)
    return run.folder
