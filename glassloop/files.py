"""Atomic writes: a file or folder appears whole or not at all, even after a loss of power."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, unique to this thread, and then rename it to `path`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def partial_folder(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def publish_folder(target: Path) -> None:
    """Rename the target's partial folder to `target`. The caller must have synced its files."""
    old = _hide(target) if target.exists() else None
    partial_folder(target).rename(target)
    sync(target.parent)
    if old:
        shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(_hide(folder), ignore_errors=True)


def _hide(folder: Path) -> Path:
    """Rename a folder before its removal, so that a half-removed one is never taken as whole."""
    hidden = folder.with_name(f".{folder.name}.old.partial")
    shutil.rmtree(hidden, ignore_errors=True)
    return folder.rename(hidden)
