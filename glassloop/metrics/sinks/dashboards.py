"""Sends the results to wandb and TensorBoard, whichever of them the run uses."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from glassloop.configs.schema import Config
from glassloop.dependencies import fix_for
from glassloop.errors import UserError
from glassloop.metrics import logbook
from glassloop.metrics.sinks.guard import Guard
from glassloop.metrics.sinks.wandb_sink import WandbSink, wandb_mode

log = logging.getLogger(__name__)


def check_sinks(config: Config) -> None:
    wandb_mode(config.run)
    if config.metrics.tensorboard and not find_spec("tensorboard"):
        raise UserError(f"metrics.tensorboard needs a package. {fix_for('tensorboard')}")


class Dashboards:
    def __init__(self, config: Config, folder: Path, guard: Guard) -> None:
        self._config, self._folder, self._guard = config, folder, guard
        self._wandb: WandbSink | None = None
        self._tensorboard: Any = None

    @contextmanager
    def opened(self, first_step: int, resuming: bool) -> Iterator[None]:
        mode = wandb_mode(self._config.run)
        if mode != "off":
            with self._guard("wandb"):
                self._wandb = WandbSink(self._config, self._folder, mode == "online", resuming)
        log.info(f"wandb is {self._wandb.state if self._wandb else 'off'}.")
        if first_step and (earlier := self._folder / logbook.NAME).exists():
            self.to_wandb(WandbSink.restore_best, logbook.read_rows(earlier))
        if self._config.metrics.tensorboard:
            with self._guard("TensorBoard"):
                from torch.utils.tensorboard import SummaryWriter

                folder = str(self._folder / "tensorboard")
                self._tensorboard = SummaryWriter(folder, purge_step=first_step or None)
        failed = True
        try:
            yield
            failed = False
        finally:
            with self._guard("TensorBoard"):
                if self._tensorboard:
                    self._tensorboard.close()
            self.to_wandb(WandbSink.close, failed)

    def log(self, row: logbook.MetricsRow, best_of: Sequence[str]) -> None:
        self.to_wandb(WandbSink.log, row, best_of)
        with self._guard("TensorBoard"):
            for key, number in row.items():
                if self._tensorboard and "/" in key:
                    self._tensorboard.add_scalar(key, number, row["step"])

    def to_wandb(self, method: Callable[..., None], *args: Any) -> None:
        """Call a method of the `WandbSink`, if wandb is on."""
        with self._guard("wandb"):
            if self._wandb:
                method(self._wandb, *args)
