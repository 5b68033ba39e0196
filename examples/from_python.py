"""Training from Python: a sweep over two learning rates.

python examples/from_python.py [key=value ...]
"""

import json
import sys

import glassloop

if __name__ == "__main__":
    for lr in (3e-6, 1e-5):
        config = glassloop.load_config("quickstart", ["train.steps=4", *sys.argv[1:]])
        config.train.lr, config.run.name = lr, f"lr-{lr}"
        folder = glassloop.train(config)
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
        print(lr, {key: value for key, value in last.items() if key.startswith("val-core/")})
