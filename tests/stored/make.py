"""Stores a small run for test_stored.py: PYTHONPATH=tests python tests/stored/make.py NAME

Run it once for each new format version, and never change the folders that exist.
"""

import os
import shutil
import sys
from pathlib import Path

from support import tiny
from support.runs import train, write_task

folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()
os.chdir(folder)
small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
tiny.KINDS["small"] = "llama", small
tiny.make_model(Path("start"), "small")
settings = [
    "model.name=start",
    "rollout={engine: transformers, prompts_per_step: 2, samples_per_prompt: 3, carry_over: true}",
    "rollout.stop=[a, e, i]",
    "teacher.self_distill=true",
    "objective.distill_weight=0.5",
    "train={steps: 3, save_every: 2}",
    "metrics.report=false",
]
run = train(write_task(Path()), "run", *settings)
for path in (run / "logs", run / "model", run / "checkpoints/step_000003", "__pycache__"):
    shutil.rmtree(path, ignore_errors=True)
