"""The trajectory files: one Parquet file for each step, with a row for each segment.

An episode is one segment, unless an agent has rewritten its history or started a sub-agent.
A long step is written and read one row group at a time, so that it is never in memory twice.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from glassloop.errors import UserError, refuse_newer
from glassloop.files import replacing
from glassloop.metrics.batch import in_pieces
from glassloop.text import text_or_json
from glassloop.trajectory import TEACHER_COLUMNS, Group, Message, Trajectory

FORMAT_VERSION = 1
ROW_GROUP_TOKENS = 2**17
Row = dict[str, Any]

_TEXT, _FLOATS, _INTS = pa.string(), pa.list_(pa.float32()), pa.list_(pa.int32())
# The columns that a person reads. The wandb table and the console show these.
READABLE = {
    "step": pa.int32(),
    "group_id": _TEXT,
    "instance_id": _TEXT,
    "repetition_id": pa.int32(),
    "segment": pa.int32(),
    "source": _TEXT,
    "category": _TEXT,
    "prompt": _TEXT,
    "response": _TEXT,
    "answer": _TEXT,
    "pred": _TEXT,
    "num_turns": pa.int32(),
    "finish_reason": _TEXT,
    "score": pa.float64(),
    "reward": pa.float64(),
    "correct": pa.bool_(),
    "advantage": pa.float64(),
    "feedback": _TEXT,
    "error": _TEXT,
    "discarded": pa.bool_(),
}
SHOWN = (*READABLE, "reward_parts")
_DETAIL = {
    "timed_out": pa.bool_(),
    "reward_extras": pa.map_(_TEXT, pa.float64()),
    "messages": pa.list_(pa.struct({"role": _TEXT, "content": _TEXT})),
    "prompt_ids": _INTS,
    "response_ids": _INTS,
    "text_offsets": _INTS,
    "loss_mask": pa.list_(pa.bool_()),
    "turn": _INTS,
    "policy_version": _INTS,
    "rollout_logprobs": _FLOATS,
    "old_logprobs": _FLOATS,
    "entropy": _FLOATS,
}
# These columns are written only if a sample of the step has them.
_OPTIONAL = dict.fromkeys(("ref_logprobs", "advantages", *TEACHER_COLUMNS), _FLOATS) | {
    "reward_parts": pa.map_(_TEXT, pa.float64()),
    "teacher_prompt_ids": _INTS,
    "tool_seconds": pa.float64(),
    "tool_errors": pa.int32(),
    "tool_timeouts": pa.int32(),
}
# Each row group's minima and maxima are kept only for columns that a query may filter by.
_FILTERED = [name for name in READABLE if name not in ("prompt", "response", "answer")]
_STORAGE = {"compression": "zstd", "use_dictionary": ["answer"], "write_statistics": _FILTERED}


class Decoder(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...

    def text_offsets(self, ids: list[int]) -> np.ndarray: ...


def step_path(folder: Path, step: int, validation: bool) -> Path:
    kind = "eval_trajectories" if validation else "trajectories"
    return folder / kind / f"step_{step:06d}.parquet"


def trajectory_rows(
    step: int, groups: Sequence[Group], decoder: Decoder, offsets: bool = False
) -> Iterator[Row]:
    """`text_offsets` is slow to compute, so the rows have it only if `offsets` is set."""
    for group in groups:
        problem = group.problem
        shared = {
            "step": step,
            "group_id": group.group_id,
            "instance_id": problem.instance_id,
            "source": problem.source,
            "category": problem.category,
            "answer": _text(problem.answer),
            "discarded": group.discarded,
        }
        prompts, asked = dict[bytes, str](), problem.messages
        for trajectory in group.trajectories:
            of_episode = shared | _episode(trajectory)
            for own in _segments(group, trajectory, asked):
                if (key := own["prompt_ids"].tobytes()) not in prompts:
                    prompts[key] = decoder.decode(own["prompt_ids"].tolist())
                if offsets:
                    starts = decoder.text_offsets(own["response_ids"].tolist())
                    own["text_offsets"] = starts.astype(np.int32)
                yield of_episode | own | {"prompt": prompts[key]}


def write_step(path: Path, step: int, groups: Sequence[Group], decoder: Decoder) -> None:
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    names = {name for sample in samples for name in (*sample.tokens, *_optional(sample))}
    if any(sample.hint for sample in samples):
        names.add("teacher_prompt_ids")
    present = {name: kind for name, kind in _OPTIONAL.items() if name in names}
    about = {"format_version": str(FORMAT_VERSION), "episodes": str(len(samples))}
    schema = pa.schema(READABLE | _DETAIL | present, about)
    rows = trajectory_rows(step, groups, decoder, offsets=True)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial, pq.ParquetWriter(partial, schema, **_STORAGE) as writer:
        for piece in in_pieces(rows, _tokens, ROW_GROUP_TOKENS):
            writer.write_table(pa.Table.from_pylist(piece, schema))


def saved_steps(folder: Path, validation: bool) -> list[int]:
    paths = step_path(folder, 0, validation).parent.glob("step_??????*.parquet")
    return sorted(int(path.stem[5:]) for path in paths if path.stem[5:].isdecimal())


def find_step(folder: Path, step: int | None, validation: bool) -> int:
    """This step if it is saved, or the newest one if `step` is None."""
    parent, steps = step_path(folder, 0, validation).parent, saved_steps(folder, validation)
    if not steps:
        raise UserError(f"There are no trajectories in {parent}. Name the folder of a run.")
    if step is not None and step not in steps:
        raise UserError(f"{parent} has no step {step}. It has {steps[0]} to {steps[-1]}.")
    return steps[-1] if step is None else step


def read_step(folder: Path, step: int | None, validation: bool) -> list[Row]:
    """The readable columns of one step. If `step` is None, those of the newest."""
    return list(read_rows(folder, find_step(folder, step, validation), validation, SHOWN))


def read_rows(
    folder: Path,
    step: int,
    validation: bool,
    columns: Sequence[str],
    indices: Iterable[int] | None = None,
) -> Iterator[Row]:
    with open_step(folder, step, validation) as reader:
        yield from reader.rows(columns, indices)


def read_table(folder: Path, step: int, validation: bool, columns: Sequence[str]) -> pa.Table:
    with open_step(folder, step, validation) as reader:
        return reader.table(columns)


def count_episodes(folder: Path, step: int, validation: bool) -> int:
    with open_step(folder, step, validation) as reader:
        return reader.episodes


class StepReader:
    """Reads one step's file. An optional column that the step lacks is skipped."""

    def __init__(self, file: pq.ParquetFile) -> None:
        self._file, self._schema = file, file.schema_arrow
        sizes = (file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))
        self._starts: list[int] = np.cumsum([0, *sizes]).tolist()  # each row group's first row
        self._recent: dict[tuple[Any, ...], pa.Table] = {}  # the last few row groups read
        about = self._schema.metadata or {}
        self.version = int(about.get(b"format_version", 1))
        self.episodes = int(about.get(b"episodes", self._starts[-1]))

    def table(self, columns: Sequence[str], parts: Iterable[int] | None = None) -> pa.Table:
        """These columns of some row groups, or of all. Read texts and tokens with `rows`."""
        lacking = set(columns) - set(self._schema.names)
        if required := lacking - {*_OPTIONAL, "segment"}:
            raise OSError(f"it has no column {min(required)}")
        parts = range(self._file.num_row_groups) if parts is None else parts
        names = [name for name in columns if name not in lacking]
        table = self._file.read_row_groups(list(parts), names, use_threads=False)
        if "segment" in lacking:  # In a file without that column, each episode is one row.
            return table.append_column("segment", pa.array(np.zeros(len(table), np.int32)))
        return table

    def rows(self, columns: Sequence[str], indices: Iterable[int] | None = None) -> Iterator[Row]:
        """The rows at these indices, or all. Only their row groups are read, one at a time."""
        starts = self._starts
        indices = range(starts[-1]) if indices is None else indices
        for part, own in groupby(indices, lambda index: bisect_right(starts, index) - 1):
            if (key := (part, *columns)) not in self._recent:
                earlier = list(self._recent.items())[-3:]
                self._recent = dict(earlier) | {key: self.table(columns, [part])}
            table, places = self._recent[key], [index - starts[part] for index in own]
            for start in range(0, len(places), 32):  # An older file is a single row group.
                yield from table.take(places[start : start + 32]).to_pylist()

    def lengths(self) -> np.ndarray:
        """Each row's number of tokens after the prompt."""
        masks = (self.table(["loss_mask"], [n])[0] for n in range(self._file.num_row_groups))
        return np.array([n or 0 for mask in masks for n in pc.list_value_length(mask).to_pylist()])


@contextmanager
def open_step(folder: Path, step: int, validation: bool) -> Iterator[StepReader]:
    path = step_path(folder, step, validation)
    try:
        with pq.ParquetFile(path) as file:
            reader = StepReader(file)
            refuse_newer(path, reader.version, FORMAT_VERSION)
            yield reader
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged: {error}. Choose another step.") from None


def _segments(group: Group, trajectory: Trajectory, asked: list[Message]) -> Iterator[Row]:
    """The columns that differ between an episode's rows."""
    exchange, hint = trajectory.exchange, trajectory.hint
    arrays = {"response_ids": trajectory.response_ids, "loss_mask": trajectory.loss_mask}
    arrays |= {"turn": np.zeros(len(trajectory.response_ids), np.int32), **trajectory.columns}
    messages = [*asked, {"role": "assistant", "content": trajectory.response}]
    if exchange:
        messages = exchange.opening.messages + exchange.messages
    response, turns = trajectory.response, trajectory.num_turns
    for number, (prompt_ids, span) in enumerate(group.segments_of(trajectory)):
        own: dict[str, Any] = {name: values[span] for name, values in arrays.items()}
        if exchange and exchange.segments:
            segment, turns = exchange.segments[number], len(np.unique(own["turn"]))
            response, messages = segment.response, segment.opening.messages + segment.messages
        if hint:
            own["teacher_prompt_ids"] = hint.prompt_of(number)
        yield own | {
            "segment": number,
            "prompt_ids": prompt_ids,
            "response": str(response),  # wandb's tables take no subclass of str.
            "messages": [{"role": m["role"], "content": _content(m)} for m in messages],
            "num_turns": turns,
        }


def _tokens(row: Row) -> int:
    """An answer counts too, since it may hold megabytes of tests."""
    return len(row["prompt_ids"]) + len(row["response_ids"]) + len(row["answer"] or "") // 256


def _optional(trajectory: Trajectory) -> Row:
    optional: Row = {}
    if parts := trajectory.grade.parts:
        optional["reward_parts"] = list(parts.items())
    if exchange := trajectory.exchange:
        optional["tool_seconds"] = exchange.seconds
        optional |= {"tool_errors": exchange.errors, "tool_timeouts": exchange.timeouts}
    return optional


def _episode(trajectory: Trajectory) -> Row:
    grade = trajectory.grade
    return _optional(trajectory) | {
        "repetition_id": trajectory.repetition_id,
        "pred": _text(grade.pred),
        "finish_reason": trajectory.finish_reason,
        "score": grade.score,
        "reward": trajectory.reward,
        "correct": grade.correct,
        "advantage": trajectory.advantage,
        "feedback": _text(grade.feedback),
        "error": _text(grade.error),
        "timed_out": grade.timed_out,
        "reward_extras": list(grade.extras.items()),
    }


def _content(message: Message) -> str | None:
    """A message's text, followed by any tool calls that it holds apart from that."""
    text = _text(message.get("content"))
    calls = message.get("tool_calls")
    return "\n".join(filter(None, [text, _text(calls)])) if calls else text


def _text(value: Any) -> str | None:
    return None if value is None else text_or_json(value)
