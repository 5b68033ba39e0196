"""The run's folder: who may write to it, and where in it a resumed run goes on."""

import json
import logging
import time
from contextlib import suppress
from pathlib import Path

from glassloop.configs.schema import RunConfig
from glassloop.errors import UserError

log = logging.getLogger(__name__)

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


def set_aside(folder: Path, first_step: int) -> None:
    """Move the results of the steps that are about to be run again to `replaced/`."""
    metrics = folder / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
    kept = [line for line in lines if _is_before(line, first_step)]
    first = f"step_{first_step:06d}.parquet"
    files = [path for path in folder.glob("*trajectories/step_*.parquet") if path.name >= first]
    if kept == lines and not files:
        return
    aside = folder / "replaced" / time.strftime("%Y%m%d-%H%M%S")
    for path in files + [metrics] * (kept != lines):
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    if kept != lines:
        metrics.write_bytes(b"".join(kept))
    log.warning(f"No checkpoint covers step {first_step} and later. Their results are in {aside}.")


def _is_before(line: bytes, step: int) -> bool:
    with suppress(ValueError, KeyError, TypeError):  # torn by a kill or a full disk
        return line.endswith(b"\n") and bool(json.loads(line)["step"] < step)
    return False
