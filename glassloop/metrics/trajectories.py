"""The trajectory files: one Parquet file for each step, with a row for each segment.

An episode is one segment, unless an agent has rewritten its history or started a sub-agent.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from glassloop.errors import UserError, refuse_newer
from glassloop.files import replacing
from glassloop.text import text_or_json
from glassloop.trajectory import TEACHER_COLUMNS, Group, Message, Trajectory

FORMAT_VERSION = 1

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
_SHOWN = (*READABLE, "reward_parts")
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


class Decoder(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...

    def text_offsets(self, ids: list[int]) -> np.ndarray: ...


def step_path(folder: Path, step: int, validation: bool) -> Path:
    kind = "eval_trajectories" if validation else "trajectories"
    return folder / kind / f"step_{step:06d}.parquet"


def trajectory_rows(step: int, groups: Sequence[Group], decoder: Decoder) -> list[dict[str, Any]]:
    rows = []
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
        prompts: dict[bytes, str] = {}
        for trajectory in group.trajectories:
            of_episode = shared | _episode(trajectory)
            for own in _segments(group, trajectory, decoder):
                if (key := own["prompt_ids"].tobytes()) not in prompts:
                    prompts[key] = decoder.decode(own["prompt_ids"].tolist())
                rows.append(of_episode | own | {"prompt": prompts[key]})
    return rows


def write_step(path: Path, rows: list[dict[str, Any]]) -> None:
    present = {name: kind for name, kind in _OPTIONAL.items() if any(name in row for row in rows)}
    about = {"format_version": FORMAT_VERSION, "episodes": sum(not row["segment"] for row in rows)}
    schema = pa.schema(READABLE | _DETAIL | present, {key: str(n) for key, n in about.items()})
    path.parent.mkdir(exist_ok=True)
    table = pa.Table.from_pylist(rows, schema)
    with replacing(path) as partial:
        pq.write_table(table, partial, compression="zstd", use_dictionary=False)


def saved_steps(folder: Path, validation: bool) -> list[int]:
    paths = step_path(folder, 0, validation).parent.glob("step_??????*.parquet")
    return sorted(int(path.stem[5:]) for path in paths if path.stem[5:].isdecimal())


def read_step(folder: Path, step: int | None, validation: bool) -> list[dict[str, Any]]:
    """The readable columns of one step. If `step` is None, those of the newest."""
    parent, steps = step_path(folder, 0, validation).parent, saved_steps(folder, validation)
    if not steps:
        raise UserError(f"There are no trajectories in {parent}. Name the folder of a run.")
    if step is not None and step not in steps:
        raise UserError(f"{parent} has no step {step}. It has {steps[0]} to {steps[-1]}.")
    table = read_table(folder, steps[-1] if step is None else step, validation, _SHOWN)
    return list(table.to_pylist())


def read_instance(folder: Path, step: int, validation: bool, instance: str) -> list[dict[str, Any]]:
    """The readable columns of one row's samples. A step that lacks the row costs little to ask."""
    ids = read_table(folder, step, validation, ["instance_id"])["instance_id"].to_pylist()
    if not (found := [index for index, own in enumerate(ids) if own == instance]):
        return []
    return list(read_table(folder, step, validation, _SHOWN).take(found).to_pylist())


def read_table(folder: Path, step: int, validation: bool, columns: Sequence[str]) -> pa.Table:
    """Read these columns. An optional column that the step lacks is skipped."""
    with _opened(step_path(folder, step, validation)) as file:
        lacking = set(columns) - set(file.schema_arrow.names)
        if required := lacking - {*_OPTIONAL, "segment"}:
            raise OSError(f"it has no column {min(required)}")
        table = file.read([name for name in columns if name not in lacking], use_threads=False)
    if "segment" in lacking:  # In a file without that column, each episode is one row.
        return table.append_column("segment", pa.array(np.zeros(len(table), np.int32)))
    return table


def count_episodes(folder: Path, step: int, validation: bool) -> int:
    with _opened(step_path(folder, step, validation)) as file:
        return int((file.schema_arrow.metadata or {}).get(b"episodes", file.metadata.num_rows))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(b"format_version", 1)
            refuse_newer(path, int(version), FORMAT_VERSION)
            yield file
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged: {error}. Choose another step.") from None


def _segments(group: Group, trajectory: Trajectory, decoder: Decoder) -> Iterator[dict[str, Any]]:
    """The columns that differ between an episode's rows."""
    exchange, hint = trajectory.exchange, trajectory.hint
    arrays = {"response_ids": trajectory.response_ids, "loss_mask": trajectory.loss_mask}
    arrays |= {"turn": np.zeros(len(trajectory.response_ids), np.int32), **trajectory.columns}
    messages = [*group.problem.messages, {"role": "assistant", "content": trajectory.response}]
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
            "text_offsets": decoder.text_offsets(own["response_ids"].tolist()).astype(np.int32),
        }


def _episode(trajectory: Trajectory) -> dict[str, Any]:
    grade, optional = trajectory.grade, dict[str, Any]()
    if grade.parts:
        optional["reward_parts"] = list(grade.parts.items())
    if exchange := trajectory.exchange:
        optional["tool_seconds"] = exchange.seconds
        optional |= {"tool_errors": exchange.errors, "tool_timeouts": exchange.timeouts}
    return optional | {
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
