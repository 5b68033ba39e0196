"""A checkpoint's state.json: where the run stood, and what it must not be resumed without."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glassloop.errors import UserError, refuse_newer

FORMAT_VERSION = 1
NAME = "state.json"
FROM_WEIGHTS = "start a new run from its weights, with model.name={} and another run.dir"


class DamagedCheckpoint(UserError):
    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem

    @classmethod
    def because(cls, checkpoint: Path, cause: str) -> "DamagedCheckpoint":
        fix = "Copy it again, or use another checkpoint. docs/resuming.md says how to edit one."
        return cls(f"{checkpoint} is damaged: {cause}.", fix)


@dataclass(frozen=True)
class State:
    """Seeds and the schedule follow from the step, and nothing else in a run is random."""

    step: int
    data_position: int
    ranks: int
    zero_stage: int
    validated: bool = True  # false if the step's validation is still to be run
    carried: Sequence[int] = ()  # the rows of the unfinished groups, and any that await a start
    nonfinite: int = 0  # the steps in a row whose gradients were not finite
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what resuming cannot change, by key
    files: Mapping[str, int] = field(default_factory=dict)  # each one's size
    format_version: int = FORMAT_VERSION

    def refuse_changes(self, now: Mapping[str, Any], checkpoint: Path | None) -> None:
        for key, value in now.items():
            if self.fixed.get(key, value) != value:
                raise UserError(
                    f"Cannot resume with another {key}: the checkpoint was written with "
                    f"{self.fixed[key]}, and now it is {value}. Set it back, or "
                    f"{FROM_WEIGHTS.format(checkpoint)}."
                )


def read_state(checkpoint: Path) -> State:
    try:
        state = json.loads((checkpoint / NAME).read_text())
        refuse_newer(checkpoint, state["format_version"], FORMAT_VERSION)
        return State(**state)
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(
            f"{checkpoint} is not a checkpoint: it has no readable {NAME}.",
            "Name a folder such as RUN_DIR/checkpoints/step_000010, which train.save_every writes.",
        ) from None


def read_whole(checkpoint: Path) -> State:
    """The state, if every file is there at its full size."""
    state = read_state(checkpoint)
    for name, size in state.files.items():
        path = checkpoint / name
        if (found := path.stat().st_size if path.is_file() else 0) != size:
            raise DamagedCheckpoint.because(checkpoint, f"{name} has {found} of its {size} bytes")
    return state
