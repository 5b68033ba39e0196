"""The run's folder: who may write to it, and where in it a resumed run goes on."""

import fcntl
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from glassloop import files
from glassloop.configs.schema import RunConfig
from glassloop.errors import UserError
from glassloop.metrics import logbook
from glassloop.trainer.checkpoint.checksums import read_checked
from glassloop.trainer.checkpoint.state import DamagedCheckpoint, State

log = logging.getLogger(__name__)

RESULTS = (logbook.NAME, "trajectories", "eval_trajectories", "checkpoints", "model")
LOCK = ".lock"
TEMPORARY = "TEMPORARY"  # A file of this name marks a checkpoint that the next one replaces.


def find_checkpoint(run: RunConfig, warn: bool = True) -> Path | None:
    """The checkpoint to go on from, if any. Refuses a folder whose results would be lost."""
    named = Path(run.resume).expanduser() if isinstance(run.resume, str) else None
    folder = Path(run.dir).expanduser() if run.dir else None
    if folder is None or not any((folder / name).exists() for name in RESULTS):
        return named
    newest = newest_checkpoint(folder, warn and run.resume)
    if run.resume is True and (newest or not (folder / "model").exists()):
        return newest
    if named and newest and named.resolve() == newest.resolve():
        return newest
    resume = ", or run.resume=true to go on from its newest checkpoint" if newest else ""
    raise UserError(f"{folder} already holds a run. Set run.dir to a new folder{resume}.")


def make_folder(run: RunConfig) -> Path:
    name = f"{run.name or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path(run.dir).expanduser() if run.dir else Path("runs", name)
    try:
        folder.mkdir(parents=True, exist_ok=bool(run.dir))
        (folder / LOCK).touch()
    except OSError as error:
        if isinstance(error, FileExistsError) and not run.dir:  # another run took this second
            time.sleep(1)
            return make_folder(run)
        raise UserError(f"Cannot make {folder}: {error.strerror}. Set another run.dir.") from None
    return folder


def refuse_if_in_use(run: RunConfig) -> None:
    if run.dir and (Path(run.dir).expanduser() / LOCK).exists():
        with locked(Path(run.dir).expanduser(), only_look=True):
            pass


@contextmanager
def locked(folder: Path, only_look: bool = False) -> Iterator[None]:
    """The kernel frees the lock when its process ends, so a killed run leaves none behind."""
    with (folder / LOCK).open("r" if only_look else "r+") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if only_look else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is using {folder}. Wait for it to end, or set another run.dir."
            ) from None
        except OSError as error:  # such as Lustre, if it is mounted without flock
            if not only_look:
                log.warning(f"Cannot lock {folder}: {error.strerror}. Start no second run in it.")
        yield


def saved_steps(folder: Path) -> list[int]:
    return list(_steps(folder, "checkpoints"))


def temporary_steps(folder: Path) -> list[int]:
    saved = _steps(folder, "checkpoints")
    return [step for step, path in saved.items() if (path / TEMPORARY).exists()]


def prune_checkpoints(folder: Path, keep: int | None, now: int, best: int | None = None) -> None:
    """Temporary ones from before the step `now` all go, and none counts towards `keep`."""
    saved, temporary = _steps(folder, "checkpoints"), temporary_steps(folder)
    lasting = [step for step in saved if step not in temporary]
    for step in [*lasting[: -keep if keep else 0], *(s for s in temporary if s < now)]:
        if step != best and saved[step].resolve() != (folder / "best").resolve():
            files.remove_folder(saved[step])


def link_best(folder: Path, best: int, save_every: int) -> None:
    """Point `best` at this step. The checkpoint that it leaves goes, unless it was due anyway."""
    link, saved = folder / "best", _steps(folder, "checkpoints")
    before = link.resolve()
    with suppress(OSError):  # Some file systems have no links.
        link.unlink(missing_ok=True)
        link.symlink_to(saved[best].relative_to(folder))
    for step, path in saved.items():
        if step < best and path.resolve() == before and (not save_every or step % save_every):
            files.remove_folder(path)


def newest_checkpoint(folder: Path, warn: object = False) -> Path | None:
    candidates = reversed(_steps(folder, "checkpoints").values())
    return next((path for path in candidates if _is_whole(path, warn)), None)


def set_aside(folder: Path, start: State) -> None:
    """Move all that is about to be made again to `replaced/`. A kill in here loses nothing."""
    for path in [*folder.glob(".*.partial"), *folder.glob("*/.*.partial")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    metrics = folder / logbook.NAME
    lines = list(logbook.read_lines(metrics)) if metrics.exists() else []
    kept = [line for line, row in lines if line.endswith("\n") and row and _is_covered(row, start)]
    later = [
        path
        for kind, last in [
            ("checkpoints", start.step if start.step or start.files else -1),
            ("trajectories", start.step),
            ("eval_trajectories", start.step - (not start.validated)),
        ]
        for step, path in _steps(folder, kind).items()
        if step > last
    ]
    if len(kept) == len(lines) and not later:
        return
    aside = move_aside(folder, later)
    if len(kept) < len(lines):
        shutil.copy(metrics, aside)
        with files.replacing(metrics) as partial:
            partial.write_text("".join(kept), "utf-8")
    log.warning(f"No checkpoint covers what came after step {start.step}. It is now in {aside}.")


def move_aside(folder: Path, paths: list[Path]) -> Path:
    """Return the new folder in `replaced/` that now holds them."""
    (folder / "replaced").mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder / "replaced"))
    shutil.copymode(folder, aside)
    for path in paths:
        place = aside / path.parent.name
        if path.parent.stat().st_dev != aside.stat().st_dev and not place.exists():
            # The checkpoints are a link to another disk, on which they stay.
            (there := path.parent.resolve() / "replaced" / aside.name).mkdir(parents=True)
            place.symlink_to(there)
        place.mkdir(exist_ok=True)
        path.rename(place / path.name)
    return aside


def _steps(folder: Path, kind: str) -> dict[int, Path]:
    """Oldest first. A copy such as step_000010.bak is the user's, and none of ours."""
    paths = (folder / kind).glob("step_*")
    numbered = ((path.name.removesuffix(".parquet")[5:], path) for path in paths)
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def _is_whole(checkpoint: Path, warn: object) -> bool:
    try:
        return bool(read_checked(checkpoint))
    except DamagedCheckpoint as error:
        if warn:
            log.warning(f"{error.problem} Falling back to what came before it.")
        return False


def _is_covered(row: logbook.MetricsRow, start: State) -> bool:
    return row["step"] <= start.step - (logbook.is_validation(row) and not start.validated)
