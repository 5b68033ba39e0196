"""Where a run starts: afresh, or from a checkpoint that its settings can honour."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassloop.configs.schema import Config, RunConfig
from glassloop.errors import UserError
from glassloop.trainer.checkpoint.checksums import in_order, read_checked, verify
from glassloop.trainer.checkpoint.folder import find_checkpoint, move_aside, refuse_if_in_use
from glassloop.trainer.checkpoint.state import DamagedCheckpoint, State

if TYPE_CHECKING:
    from glassloop.distributed import Cluster

log = logging.getLogger(__name__)


class StartAgain(Exception):
    """The run's newest checkpoint was damaged, so start-up begins again without it."""


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    state: State
    resuming: bool  # whether run.resume is set, even if there is no checkpoint yet

    def fixing(self, values: dict[str, Any]) -> "Start":
        """Refuse values that differ from the checkpoint's, and record them for later resumes."""
        self.state.refuse_changes(values, self.checkpoint)
        return replace(self, state=replace(self.state, fixed={**self.state.fixed, **values}))


def starting_point(config: Config, training: bool) -> Start:
    if config.run.resume and not training:
        raise UserError("Validation alone has nothing to resume: remove run.resume.")
    fresh = State(0, 0, int(os.environ.get("WORLD_SIZE", 1)), config.train.zero_stage, False)
    if fresh.ranks % (size := config.rollout.tensor_parallel):
        raise UserError(
            f"rollout.tensor_parallel={size} needs a multiple of {size} ranks, not {fresh.ranks}. "
            f"Start it with `torchrun --nproc-per-node {size} -m glassloop train ...`."
        )
    refuse_if_in_use(config.run)
    checkpoint = find_checkpoint(config.run)
    state = read_checked(checkpoint) if checkpoint else fresh
    state = replace(state, ranks=fresh.ranks, zero_stage=fresh.zero_stage)  # for the next save
    start = Start(checkpoint, state, bool(config.run.resume)).fixing(_fixed_settings(config))
    if "model.adapter" in state.fixed and not config.model.adapter:
        raise UserError("The checkpoint's run started from an adapter: set model.adapter to it.")
    if checkpoint and config.model.adapter and "model.adapter" not in state.fixed:
        raise UserError(
            "The checkpoint's run started from no adapter. Remove model.adapter to resume it, or "
            "start a new run from the adapter, with another run.dir and no run.resume."
        )
    return start


def verify_or_fall_back(start: Start, run: RunConfig, folder: Path, cluster: "Cluster") -> None:
    """Read every byte of the checkpoint once. That waits until the ranks can share the work."""
    checkpoint, names = start.checkpoint, in_order(start.state.files)
    assert checkpoint
    try:
        cluster.gather_or_raise(lambda: verify(checkpoint, names[cluster.rank :: cluster.size]))
    except DamagedCheckpoint as error:
        if run.resume is not True:
            raise
        aside = cluster.gather(move_aside(folder, [checkpoint]) if cluster.rank == 0 else None)[0]
        log.warning(f"{error.problem} It is now in {aside}. Falling back to what came before it.")
        raise StartAgain from None


def _fixed_settings(config: Config) -> dict[str, Any]:
    """With others, the position in the data would mean other rows, or the adapters other things."""
    model = config.model
    adapters = {"model.lora_alpha": model.lora_alpha, "model.lora_targets": model.lora_targets}
    return {
        "run.seed": config.run.seed,
        "data.shuffle": config.data.shuffle,
        "model.lora_rank": model.lora_rank,
        **(adapters if model.lora_rank else {}),
    }
