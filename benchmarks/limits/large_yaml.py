"""How soon a huge, wrong config is refused: python -m benchmarks.limits.large_yaml

Each figure is the CPU time of a whole `glassloop train` command, with its start-up.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

LIMIT = 60  # CPU seconds, after which a command is ended
ARGUMENT = 130_000  # Linux passes no argument of over 128 KiB.
ROW = json.dumps({"question": "Ann has 3 pies 🥧 and eats one. " * 10, "answer": "2"})


def keys(line: str, count: int, size: int) -> str:
    """`count` numbered lines, padded to `size` characters in all."""
    return "".join(line.format(n).ljust(size // count - 1, "x") + "\n" for n in range(count))


def aliases(size: int) -> str:
    lines = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    return f"a0: &a0 {'x' * size}\n{''.join(lines)}"


# Those with 49,000 keys or 99,000 items are just within the limit of values, and so are read whole.
FILES: dict[str, Callable[[int], str]] = {
    "A list in brackets": lambda size: f"data:\n  train: [{'1, ' * (size // 3)}]",
    "A list of lines": lambda size: "data:\n  train:\n" + "  - a.jsonl\n" * (size // 12),
    "99,000 wrong items": lambda size: "run:\n  seed:\n" + keys("  - {}", 99_000, size),
    "A map": lambda size: keys("key{}: ", size // 16, size),
    "49,000 unknown keys": lambda size: keys("key{}: ", 49_000, size),
    "49,000 in one section": lambda size: "trainer:\n" + keys("  key{}: ", 49_000, size),
    "49,000 dotted keys": lambda size: keys("run.seed.key{}: ", 49_000, size),
    "A mistake on the last line": lambda size: keys("key{}: ", 49_000, size) + "a: b: c",
    "One long value": lambda size: f"run:\n  seed: {'word ' * (size // 5)}",
    "One long key": lambda size: f"? {'k' * size}\n: 1",
    "One long file name": lambda size: f"model.name: m\ndata.train: {'x' * size}",
    "Comments": lambda size: "# a comment\n" * (size // 12) + "train.lrr: 1",
    "JSON Lines": lambda size: f"{ROW}\n" * (size // len(ROW)),
    "A JSON object of rows": lambda size: f'{{"data": [{f"{ROW}, " * (size // len(ROW))}{ROW}]}}',
    "CSV": lambda size: "question,answer\n" + "What is 3 + 4?,7\n" * (size // 17),
    "Deep nesting": lambda size: "model: " + "[" * (size // 2) + "]" * (size // 2),
    "Aliases": aliases,
    "A file that extends itself": lambda size: "extends: c.yaml\n" + keys("k{}: ", 49_000, size),
}
OVERRIDES = {
    "A long override": f"run.seed=[{'1,' * (ARGUMENT // 2)}]",
    "A long flag": f"--run.seed=[{'1,' * (ARGUMENT // 2)}]",
    "A deep override": f"run.seed={'[' * ARGUMENT}",
}


def refuse(argument: str, folder: str) -> str:
    """The seconds, and the length of the message."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, "-m", "glassloop", "train", argument],
        cwd=folder,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (LIMIT, LIMIT)),
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != 2:
        return f"over {LIMIT} s" if done.returncode < 0 else f"exit status {done.returncode}"
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{seconds:.1f} s, {len(done.stderr):,} characters"


def measure(name: str, megabytes: list[int], folder: str) -> Iterator[str]:
    if name in OVERRIDES:
        yield refuse(OVERRIDES[name], folder)
    for size in megabytes if name in FILES else ():
        Path(folder, "c.yaml").write_text(FILES[name](size * 10**6))
        yield refuse("c.yaml", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--only", nargs="+", default=[*FILES, *OVERRIDES], metavar="INPUT")
    args = parser.parse_args()
    print("| Input |", *(f"{size} MB |" for size in args.megabytes))
    print("|---" * (1 + len(args.megabytes)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            print(f"| {name} | {' | '.join(measure(name, args.megabytes, folder))} |", flush=True)


if __name__ == "__main__":
    main()
