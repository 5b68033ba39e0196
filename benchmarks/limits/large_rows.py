"""A node's memory with rows of 3 MB: python -m benchmarks.limits.large_rows

Under torchrun, each rank loads code problems as start-up does, holds every problem as the check of
the answers and validation do, and reads every row. Memory is the rise in the ranks' summed PSS,
sampled about every 20 ms. The last column adds the scratch file, as if TMPDIR were a tmpfs.
"""

import argparse
import csv
import gzip
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

ROW_BYTES = 3 * 2**20
GROUP = 234  # the rows of a Parquet row group or an Arrow batch: all of the usual file
FILES = [
    "rows.jsonl", "rows.parquet", "small_groups.parquet", "rows.jsonl.gz", "rows.json", "rows.csv",
    "rows.arrow",
]  # fmt: skip


def problems(count: int) -> Iterator[dict[str, str]]:
    """As in APPS, one cell of JSON text holds all the tests."""
    rng = random.Random(0)
    for number in range(count):
        texts = [rng.randbytes(ROW_BYTES // 200).hex() for _ in range(100)]
        tests = json.dumps({"inputs": texts[:50], "outputs": texts[50:]})
        yield {"question": f"Solve problem {number}.", "input_output": tests}


def write(path: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = problems(count)
    if path.suffix in (".parquet", ".arrow"):
        schema = pa.schema({"question": pa.string(), "input_output": pa.string()})
        with (pa.ipc.new_file if path.suffix == ".arrow" else pq.ParquetWriter)(
            path, schema
        ) as out:
            while group := list(islice(rows, 8 if "small" in path.name else GROUP)):
                out.write_table(pa.Table.from_pylist(group))
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["question", "input_output"])
            csv.writer(file).writerows(row.values() for row in rows)
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def rank(path: Path, marks: Path) -> None:
    import pyarrow.parquet  # noqa: F401  A trainer has it loaded anyway.

    from glassloop.configs.schema import DataConfig
    from glassloop.rollout.data.problems import load_problems

    def reach(stage: str, note: float = 0) -> None:
        (marks / f"{stage}-{os.getpid()}-{note}").touch()
        while not (marks / f"after_{stage}").exists():
            time.sleep(0.05)

    reach("ready")
    started = time.process_time()
    loaded = load_problems([str(path)], DataConfig(), held_out=False)
    held = list(loaded.examples(20_000))
    assert all(len(problem.row["input_output"]) > ROW_BYTES for problem in held)
    reach("done", time.process_time() - started)


def memory(ranks: list[psutil.Process]) -> tuple[int, int]:
    """The ranks' PSS, and the size of the nameless files that they have open."""
    nameless = {}
    for link in (link for each in ranks for link in Path(f"/proc/{each.pid}/fd").iterdir()):
        with suppress(OSError):
            if not (file := link.stat()).st_nlink:
                nameless[file.st_ino] = file.st_size
    return sum(each.memory_full_info().pss for each in ranks), sum(nameless.values())


def measure(path: Path, count: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        marks = Path(name)
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        each = ["-m", __spec__.name, "--rank", str(path), name]
        launcher = psutil.Popen(
            [sys.executable, "-m", *torchrun, f"--nproc-per-node={count}", *each],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )

        def waiting_for(stage: str) -> bool:
            time.sleep(0.02)
            if launcher.poll() is not None:
                sys.exit("A rank failed.")
            return len(list(marks.glob(f"{stage}-*"))) < count

        while waiting_for("ready"):
            pass
        ranks = [psutil.Process(int(mark.name.split("-")[1])) for mark in marks.glob("ready-*")]
        (idle, other_files), samples = memory(ranks), []
        (marks / "after_ready").touch()
        while waiting_for("done"):
            samples.append(memory(ranks))
        samples.append(memory(ranks))
        seconds = sum(float(mark.name.split("-")[2]) for mark in marks.glob("done-*"))
        (marks / "after_done").touch()
        launcher.wait()
    peaks = max(pss for pss, _ in samples), samples[-1][0], max(map(sum, samples)) - other_files
    return f"{seconds:.0f} | " + " | ".join(f"{(size - idle) / 2**20:,.0f}" for size in peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[234, 2340])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES[:2])
    parser.add_argument("--rank", type=Path, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        rank(*args.rank)
        return
    print("| File | MiB | Ranks | CPU seconds | Peak MiB | Then | Peak with the scratch file |")
    print("|---" * 7 + "|")
    for rows, file in ((rows, file) for rows in args.rows for file in args.files):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, file), rows)
            for count in args.ranks:
                size = path.stat().st_size / 2**20
                print(f"| `{file}` | {size:,.0f} | {count} | {measure(path, count)} |", flush=True)


if __name__ == "__main__":
    main()
