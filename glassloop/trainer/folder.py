"""The run's folder: who may write to it, and where in it a resumed run goes on."""

import time
from pathlib import Path

from glassloop.configs.schema import RunConfig
from glassloop.errors import UserError

RESULTS = ("metrics.jsonl", "trajectories", "eval_trajectories", "checkpoints", "model")


def find_checkpoint(run: RunConfig) -> Path | None:
    """The checkpoint to go on from, if any. Refuses a folder whose results would be lost."""
    folder = Path(run.dir).expanduser() if run.dir else None
    newest = max(folder.glob("checkpoints/step_*"), default=None) if folder else None
    checkpoint = Path(run.resume) if isinstance(run.resume, str) else newest if run.resume else None
    if folder is None or not any((folder / name).exists() for name in RESULTS):
        return checkpoint
    if checkpoint and newest and checkpoint.resolve() == newest.resolve():
        return checkpoint
    if run.resume is True and not (folder / "model").exists():
        return None  # it ended before its first checkpoint
    resume = ", or run.resume=true to go on from its newest checkpoint" if newest else ""
    raise UserError(f"{folder} already holds a run. Set run.dir to a new folder{resume}.")


def make_folder(run: RunConfig) -> Path:
    name = f"{run.name or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path(run.dir).expanduser() if run.dir else Path("runs", name)
    try:
        folder.mkdir(parents=True, exist_ok=bool(run.dir))
    except OSError as error:
        if isinstance(error, FileExistsError) and not run.dir:  # another run took this second
            time.sleep(1)
            return make_folder(run)
        raise UserError(f"Cannot make {folder}: {error.strerror}. Set another run.dir.") from None
    return folder
