"""Loads a folder or a hub id with the `datasets` library, and picks the wanted split."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.readers import DATA_SUFFIXES, batch_rows, unpacked_name

log = logging.getLogger(__name__)

USUAL_SPLITS = ("train", "validation", "test")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")


def data_set_rows(
    name: str, location: str, subset: str | None, split: str | None, held_out: bool
) -> tuple[Iterable[DataRow], str]:
    """The rows, and the library's fingerprint of them."""
    import datasets

    datasets.disable_progress_bars()
    is_saved = any(Path(location, mark).exists() for mark in ("dataset_dict.json", "state.json"))
    if is_saved and subset:
        raise UserError(f"The data set {name} is from save_to_disk, and has no subsets.")
    try:
        if is_saved:
            loaded = datasets.load_from_disk(location)
            loaded = _sliced(loaded, split) if split else loaded
        else:
            loaded = datasets.load_dataset(location, subset, split=split)
            if Path(location).is_dir() and not subset:
                _warn_of_unread_files(name, Path(location))
    except Exception as error:  # the library passes on its parsers' and its HTTP client's errors
        cause = f"{error} {error.__cause__ or ''}".strip().rstrip(".")
        raise UserError(
            f"The data set {name} cannot be loaded: {cause}. Check the name "
            "(owner/name:subset@split) and the connection, or name a local file."
        ) from None
    if isinstance(loaded, dict):
        loaded = loaded[_default_split(name, list(loaded), held_out)]
    if not len(loaded):
        raise UserError(f"The data set {name} has no rows. Name another split or data set.")
    return batch_rows(loaded.with_format("arrow").iter(1024)), loaded._fingerprint


def _default_split(name: str, splits: list[str], held_out: bool) -> str:
    wanted = ["validation", "test"] if held_out else ["train"]
    if not (found := [choice for choice in wanted if choice in splits]):
        raise UserError(
            f"The data set {name} has no {' or '.join(wanted)} split, only "
            f"{', '.join(splits)}. Choose one by ending the name with @SPLIT."
        )
    if others := [split for split in splits if split not in USUAL_SPLITS]:
        log.warning(
            f"{name}: the split {found[0]} is read, and not {', '.join(others)}. To read both, "
            f"end the name with @{found[0]}+{others[0]}."
        )
    return found[0]


def _sliced(saved: Any, spec: str) -> Any:
    """Apply a split such as `train[:10%]+test`, which `load_from_disk` does not take."""
    import datasets

    splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    sizes = {name: len(rows) for name, rows in splits.items()}
    whole = "+".join(splits) if spec == "all" else spec
    ranges = datasets.ReadInstruction.from_spec(whole).to_absolute(sizes)
    parts = [splits[part.splitname].select(range(part.from_, part.to)) for part in ranges]
    return datasets.concatenate_datasets(parts)


def _warn_of_unread_files(name: str, folder: Path) -> None:
    """The library passes over a file whose name is no split's, or whose format is the rarer one."""
    import datasets

    splits = datasets.load_dataset_builder(str(folder)).config.data_files or {}
    read = {Path(file).resolve() for files in splits.values() for file in files}
    unread = [
        str(path.relative_to(folder))
        for path in sorted(folder.rglob("*"))
        if unpacked_name(path).suffix.lower() in DATA_SUFFIXES
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        and path.name not in NOT_DATA
        and path.resolve() not in read
    ]
    if unread:
        more = f" and {len(unread) - 10} more" if unread[10:] else ""
        log.warning(
            f"{name}: these files belong to no split, and are not read: {', '.join(unread[:10])}"
            f"{more}. To use them, list the files or give a pattern such as FOLDER/*.jsonl."
        )
