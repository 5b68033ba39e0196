"""The retry task as an environment and as an agent: python -m benchmarks.retry_agent"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.staleness import train

AGENT = Path(__file__).parents[1] / "examples/retry_agent.py"
WAYS = {
    "`grpo_retry`": ["grpo_retry"],
    "The agent": ["quickstart", f"rollout.agent={AGENT}:agent", "rollout.max_turns=2"],
}
SHOWN = {"Accuracy": "val-core/basics/acc/mean@1", "First try": "val-aux/basics/first_try/mean@1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    print(f"| Seed | Run | {' | '.join(SHOWN)} | Sampling, s | Step, s |\n{'|---' * 6}|")
    for seed in args.seeds:
        # The two take turns to go first, since a machine's speed drifts.
        for name in list(WAYS)[:: -1 if seed % 2 else 1]:
            rows = train([*WAYS[name], *args.overrides], seed, None)
            found = [[f"{row[key]:.0%}" for row in rows if key in row] for key in SHOWN.values()]
            cells = [" to ".join(own) for own in found]
            for key in ("timing_s/gen", "timing_s/step"):
                cells.append(f"{fmean(row[key] for row in rows if key in row):.2f}")
            print(f"| {seed} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
