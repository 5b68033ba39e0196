"""Large data stays on disk: it is read in pieces, fetched by the row, and shared among ranks."""

import csv
import gzip
import json
import os
import pickle
import resource
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from glassloop.configs.schema import DataConfig
from glassloop.errors import UserError
from glassloop.rollout.data import question
from glassloop.rollout.data.disk import data_file
from glassloop.rollout.data.json_rows import json_rows
from glassloop.rollout.data.problems import load_problems
from glassloop.rollout.data.readers import read_rows
from glassloop.trajectory import Problem

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def write(path, rows):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, use_dictionary=False, row_group_size=4)
    elif path.suffix == ".csv":
        with path.open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(text.encode(), 1))
    else:
        path.write_text(text)
    return str(path)


def load(*names):
    return load_problems(list(names), DataConfig(), held_out=False)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv"])
def test_loading_and_holding_every_problem_takes_a_fraction_of_the_data(tmp_path, name):
    size, count = 50_000, 400
    rows = [{"prompt": f"Q{n}", "answer": f"{n:5}" * (size // 5)} for n in range(count)]
    path = write(tmp_path / name, rows)
    tracemalloc.start()
    held = list(load(path))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    assert held[77].row == rows[77]
    fetched = tracemalloc.get_traced_memory()[1] - kept
    tracemalloc.stop()
    assert kept < size * count / 20 and peak < size * count / 3 and fetched < 3 * size
    assert [{"prompt": p.prompt, "answer": p.answer} for p in held] == rows


def test_a_large_problem_is_copied_and_pickled_whole(tmp_path):
    row = {"prompt": "p" * 5000, "answer": ["a" * 5000], "completion": "c" * 5000, "system": "s"}
    (problem,) = load(write(tmp_path / "a.jsonl", [row]))
    plain = Problem("0", "a", None, row["prompt"], row["answer"], row, "s", row["completion"])
    assert pickle.loads(pickle.dumps(problem)) == plain and problem.messages == plain.messages
    changed = pickle.loads(pickle.dumps(replace(problem, answer="B", row={})))
    assert changed == replace(plain, answer="B", row={})


def test_many_shards_take_one_descriptor(tmp_path):
    for number in range(30):
        write(tmp_path / f"s{number:02}.jsonl", [{"prompt": f"Q{number}"}])
    before = set(os.listdir("/proc/self/fd"))
    problems = load(f"{tmp_path}/*.jsonl")
    assert [problem.prompt for problem in problems] == [f"Q{number}" for number in range(30)]
    assert len(set(os.listdir("/proc/self/fd")) - before) == 1


@pytest.mark.parametrize("size", [2000, 200_000])
def test_no_room_for_the_rows_is_explained(tmp_path, size):
    path = write(tmp_path / "a.jsonl", [{"prompt": "x" * size}])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=r"Cannot keep the data's rows in /.*set TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            load(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def outcome(text):
    try:
        return list(json_rows(Path("a"), text))
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_that_is_cut_anywhere_gives_the_same_rows_or_error(indent):
    rows = [{"a": '🥧 "x"', "b": [-1.5e-10, None, False, -float("inf")]}, {"a": 10**20}]
    whole = f"{json.dumps(rows, indent=indent)}\n{json.dumps({'data': rows})}"
    assert outcome(whole) == rows * 2
    for text in (whole[:at] + whole[at + 1 :] for at in range(len(whole) + 1)):
        for size in (1, 7, 40):
            assert outcome(text[n : n + size] for n in range(0, len(text), size)) == outcome(text)


def test_an_encoding_or_damage_that_shows_after_the_first_piece(tmp_path):
    rows = [{"prompt": f"What is {n} and one more?"} for n in range(data_file.PIECE // 30)]
    rows.append({"prompt": "Janet’s café"})
    text = Path(write(path := tmp_path / "a.jsonl", rows)).read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("cp1252"))
    assert list(read_rows(path)) == rows
    path.write_bytes(text.encode() + b'{"prompt": "\xe9"}')
    with pytest.raises(UserError, match=f"line {len(rows) + 1}: the text is damaged"):
        list(read_rows(path))


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, b"prompt,answer\nQ,1\n")
    os.close(writing)
    assert list(read_rows(Path(f"/dev/fd/{reading}"))) == [{"prompt": "Q", "answer": "1"}]
    os.close(reading)


@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        ("assert f(2) == 2\n" * 9, "Your code should pass tests like this one:\nassert f(1) == 1"),
        ("x = '''\n" + "assert f(2) == 2\n" * 9 + "'''", "The tests call it like this:\nf(1)"),
        ("assert f(2) == 2\n" * 9 + "assert (", None),
    ],
    ids=["asserts", "a string", "not Python"],
)
def test_long_tests_are_parsed_in_parts_and_once(monkeypatch, rest, shown):
    monkeypatch.setattr(question, "LONG_TESTS", 5)
    assert question.revealing_test(f"assert f(1) == 1\n{rest}", "Write it.") == shown
    monkeypatch.delattr(question, "_parsed")
    assert question.revealing_test(f"assert f(1) == 1\n{rest}", "Write it.") == shown


RANK = """
import json, logging, os, sys
from glassloop.rollout.data.problems import DataConfig, UserError, load_problems
logging.basicConfig(stream=sys.stdout, format="%(message)s")
held = []
for name in sys.stdin:
    try:
        held.append(load_problems([name.strip()], DataConfig(), False))
        file = os.fstat(held[-1].parts[0].rows._scratch.descriptor)
        print(file.st_ino, held[-1][0].prompt, flush=True)
    except UserError as error:
        print(error, flush=True)
"""


def test_the_ranks_of_a_node_share_one_fresh_copy_and_leave_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"WORLD_SIZE": "3", "MASTER_PORT": "1", "TMPDIR": str(scratch)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def loaded(ranks, path, lines=1):
        for rank in ranks:
            print(path, file=rank.stdin)
        return ["".join(rank.stdout.readline() for _ in range(lines)) for rank in ranks]

    with ExitStack() as stack:
        start = [sys.executable, "-c", RANK]
        a, b, c = ranks = [subprocess.Popen(start, env=environment, **pipes) for _ in range(3)]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)

        (path := tmp_path / "a.csv").write_bytes("prompt\nJanet’s café\n".encode("cp1252"))
        (said,) = set(loaded(ranks, path, lines=2))
        assert "reading it as cp1252" in said and said.endswith(" Janet’s café\n")

        path.write_text("prompt,answer\nOne cell\n")
        assert all("line 2: the row has 1 cell" in said for said in loaded(ranks, path))

        path.write_text("prompt\nOld\n")
        assert loaded([a], path)[0].endswith(" Old\n")
        path.write_text("prompt\nNewer\n")
        assert loaded([b], path)[0].endswith(" Newer\n")
        b.kill()
        b.wait()
        assert loaded([c], path)[0].endswith(" Newer\n")
        assert not list(scratch.iterdir())
