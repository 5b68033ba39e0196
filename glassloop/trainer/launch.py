"""The Python entry points. The inputs are checked first, so that a mistake shows in seconds."""

from pathlib import Path

from glassloop.configs.schema import Config
from glassloop.console import library_output_to
from glassloop.trainer.checkpoint.shortage import explaining_shortages
from glassloop.trainer.preflight import preflight


def train(config: Config) -> Path:
    """Train as the config says, and return the run's folder."""
    return _launch(config, training=True)


def evaluate(config: Config) -> Path:
    """Run validation alone, and return the run's folder."""
    return _launch(config, training=False)


def _launch(config: Config, training: bool) -> Path:
    with explaining_shortages(config), preflight(config, training) as checked:
        with library_output_to(None):
            from glassloop.trainer.setup import execute
        return execute(config, checked, training)
