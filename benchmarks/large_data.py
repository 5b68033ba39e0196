"""Start-up time and memory as the data grows: python -m benchmarks.large_data GSM8K.jsonl

The file's rows are repeated, each with its own number. A random model with SmolLM2's tokenizer and
chat template takes one short step on them, with the `math` reward.
"""

import argparse
import csv
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.jobs import watch
from benchmarks.speed.workloads import Shape, write_model
from glassloop.console import library_output_to

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The file, its rows, and data.max_prompt_tokens. The first is the baseline.
CASES = [
    ("rows.jsonl", 1_000, None),
    ("rows.jsonl", 100_000, None),
    ("rows.jsonl", 1_000_000, None),
    ("rows.jsonl", 1_000_000, 512),
    ("rows.csv", 1_000_000, None),
    ("verl.parquet", 1_000_000, None),
]


def as_verl(number: int, row: dict[str, str]) -> dict[str, object]:
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": row["question"]}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": row["answer"].split("#### ")[-1]},
        "extra_info": {"split": "train", "index": number, **row},
    }


def write(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        made = (as_verl(*pair) for pair in enumerate(rows))
        parts = iter(lambda: list(islice(made, 50_000)), [])
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, parts)), path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["question", "answer"])
            csv.writer(file).writerows((row["question"], row["answer"]) for row in rows)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines, with question and answer")
    given = [json.loads(line) for line in parser.parse_args().file.read_text().splitlines()]
    print("| File | Rows | MiB | Prompt limit | Seconds | GiB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with library_output_to(None):
            write_model(Shape(64, 2, 128, 2, 1, 49152), scratch / "model", on_gpu=False)
            AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(scratch / "model")
        for case, (file, count, limit) in enumerate(CASES):
            rows = enumerate(islice(cycle(given), count))
            write(scratch / file, (r | {"question": f"{n}. {r['question']}"} for n, r in rows))
            settings = [f"model.name={scratch}/model", f"data.train={scratch / file}"]
            settings += [f"data.max_prompt_tokens={limit or 'null'}", f"run.dir={scratch}/{case}"]
            settings += ["reward.name=math", "train.steps=1", "rollout.max_new_tokens=2"]
            started = time.perf_counter()
            memory = watch(["glassloop", "train", "grpo", *settings])
            seconds, size = time.perf_counter() - started, (scratch / file).stat().st_size / 2**20
            cells = f"{size:.0f} | {limit or ''} | {seconds:.0f} | {memory:.2f}"
            print(f"| `{file}` | {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
