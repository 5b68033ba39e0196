"""TensorBoard, and the start-up check of the sinks. wandb and metrics.jsonl have own modules."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from glassloop.configs.schema import Config
from glassloop.dependencies import fix_for
from glassloop.errors import UserError
from glassloop.metrics.wandb_sink import wandb_mode


def check_sinks(config: Config) -> None:
    wandb_mode(config.run)
    if config.metrics.tensorboard and not find_spec("tensorboard"):
        raise UserError(f"metrics.tensorboard needs a package. {fix_for('tensorboard')}")


class TensorBoardSink:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_step or None)

    def log(self, row: Mapping[str, float]) -> None:
        for key, number in row.items():
            if "/" in key:
                self._writer.add_scalar(key, number, row["step"])

    def close(self) -> None:
        self._writer.close()
