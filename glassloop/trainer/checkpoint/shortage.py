"""What to tell a user whose memory or disk has run out."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.files import DISK_FULL

# torch has an error type for a GPU alone, and NCCL and cuBLAS have none.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc")
_MAKE_ROOM = (
    "Make room, and go on with run.resume=true. train.keep_checkpoints bounds what a run takes."
)
_WHOLE_MODEL = "To save, the first rank holds all trained weights in host memory, in float32."


def cannot_write(path: Path, error: Exception) -> UserError:
    if _is_memory(error):
        return UserError(f"Out of memory while saving {path}: {error!s:.300}\n{_WHOLE_MODEL}")
    existing = next(folder for folder in path.absolute().parents if folder.is_dir())
    fix = "Correct that, in the run's folder or in the model's files, and try again."
    return UserError(
        f"Cannot write {path}: {type(error).__name__}: {error!s:.600}\nWhat was saved before is "
        f"whole. {f'The disk is full. {_MAKE_ROOM}' if _is_full(existing, error) else fix}"
    )


def check_room(folder: Path, what: str, size: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # Some network disks give no size.
        raise UserError(
            f"{what} needs at least {size / 2**20:,.1f} MiB, and the disk of {folder} has "
            f"{usage.free / 2**20:,.1f} MiB free. Make room, or set run.dir to another disk."
        )


def check_host_memory(size: int) -> None:
    if (free := psutil.virtual_memory().available) < size:
        raise UserError(f"The host has only {free / 2**30:,.1f} GiB of free memory. {_WHOLE_MODEL}")


def _is_full(folder: Path, error: Exception) -> bool:
    """safetensors gives the cause only in words. torch gives none, so we try a write ourselves."""
    if isinstance(error, OSError) and error.errno:
        return error.errno in DISK_FULL
    if any(os.strerror(code) in str(error) for code in DISK_FULL):
        return True
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as refusal:
        return refusal.errno in DISK_FULL
    return False


@contextmanager
def explaining_shortages(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise UserError(f"The disk is full ({error}). {_MAKE_ROOM}") from None
        if not _is_memory(error):
            raise
        sampling = getattr(error, "in_engine", False)  # The rollout's scheduler marks its errors.
        remedies = "".join(f"\n  {line}" for line in _remedies(config, sampling))
        raise UserError(
            f"Out of memory in the {'engine' if sampling else 'trainer'}: {error!s:.300}\n"
            f"These would help:{remedies}"
        ) from None


def _is_memory(error: Exception) -> bool:
    refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return refused or isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _remedies(config: Config, sampling: bool) -> Iterator[str]:
    """The cheapest first, and none that is in force already."""
    train, rollout, teacher = config.train, config.rollout, config.teacher
    share = f"a lower rollout.gpu_memory_utilization (now {rollout.gpu_memory_utilization})"
    if sampling:
        yield from (share, "a lower rollout.engine_args.max_num_seqs")
        yield f"a higher rollout.tensor_parallel (now {rollout.tensor_parallel})"
    else:
        yield f"a lower train.micro_batch_tokens (now {train.micro_batch_tokens})"
        yield f"a lower train.head_chunk_tokens (now {train.head_chunk_tokens})"
        yield from ["train.gradient_checkpointing=true"] * (not train.gradient_checkpointing)
        yield from [f"rollout.sleep=true, or {share}"] * (not rollout.sleep)
    yield from ["train.zero_stage=3, on several ranks"] * (train.zero_stage < 3)
    yield from ["train.offload_optimizer=true"] * (not train.offload_optimizer)
    yield from ["model.lora_rank=16"] * (not config.model.lora_rank)
    if config.has_teacher and not teacher.offload:
        yield "teacher.offload=true, unless the teacher is a server"
    yield f"a lower rollout.max_new_tokens (now {rollout.max_new_tokens}) or data.max_prompt_tokens"
