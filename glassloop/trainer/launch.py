"""The Python entry points. The inputs are checked first, so that a mistake shows in seconds."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from glassloop.configs.given import with_objects
from glassloop.configs.schema import Config
from glassloop.console import library_output_to
from glassloop.trainer.checkpoint.resume import StartAgain
from glassloop.trainer.checkpoint.shortage import explaining_shortages
from glassloop.trainer.preflight import preflight
from glassloop.user_code import giving


def train(config: Config, data: Any = None, eval_data: Any = None, reward: Any = None) -> Path:
    """Train as the config says, and return the run's folder.

    `data` and `eval_data` stand in for `data.train` and `data.eval`. Each is a `datasets.Dataset`
    or a list of dicts. `reward` stands in for `reward.name`. It is a callable, a list of them, or
    a dict from callables to weights.
    """
    return _launch(*with_objects(config, data, eval_data, reward), training=True)


def evaluate(config: Config, eval_data: Any = None, reward: Any = None) -> Path:
    """Run validation alone, and return the run's folder. The arguments are as for `train`."""
    return _launch(*with_objects(config, None, eval_data, reward), training=False)


def _launch(config: Config, objects: dict[str, Any], training: bool) -> Path:
    with giving(objects), explaining_shortages(config):
        while True:
            with suppress(StartAgain), preflight(config, training) as checked:
                with library_output_to(None):
                    from glassloop.trainer.setup import execute
                return execute(checked, training)
