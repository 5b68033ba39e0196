"""The examples run, and agree with the trainers that they attach to."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow


def test_the_metrics_attach_to_trl(models, tmp_path, capsys):
    example = Path(__file__).parents[1] / "examples" / "trl_metrics.py"
    # Runs in this process have made it a rank; the example is a process alone.
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    command = [sys.executable, example, models("untied"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    steps = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][:2]
    for row in steps:
        assert row["reward/raw_reward"] == pytest.approx(row["reward"])
        assert row["optimization/entropy"] == pytest.approx(row["entropy"], rel=1e-4)
        assert row["response_stats/response_len"] == row["completions/mean_length"]
        assert row["reward/signal_group_frac"] == 1 - row["frac_reward_zero_std"]
        assert row["reward/before/count_frac"] == 0.5

    # TRL's own keys alone: a random model writes to the limit.
    state = json.loads((path := tmp_path / "trainer_state.json").read_text())
    own = r"[a-z_]+|(completions|rewards|clip_ratio)/.*"
    rows = [{k: v for k, v in row.items() if re.fullmatch(own, k)} for row in state["log_history"]]
    path.write_text(json.dumps(state | {"log_history": rows}))
    assert main(["diagnose", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    (finding,) = found["findings"]
    assert finding["rule"] == "truncation" and "completions/clipped_ratio" in finding["evidence"]
    assert "mismatch" in found["unjudged"] and "no_signal" not in found["unjudged"]
