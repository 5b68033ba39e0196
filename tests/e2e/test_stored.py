"""A small run of each stored format's version opens whole. stored/make.py adds one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.runs import read_rows, read_samples, read_steps, untimed, weights

import glassloop
from glassloop.configs import loader
from glassloop.metrics import logbook, trajectories
from glassloop.metrics.diagnosis import doctor
from glassloop.scripts.cli import main
from glassloop.trainer.checkpoint import state

STORED = sorted((ROOT / "tests/stored").glob("version_*"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return Path("run")


def test_the_current_versions_have_a_stored_run():
    modules = (loader, logbook, trajectories, doctor, state)
    assert STORED[-1].name == f"version_{max(module.FORMAT_VERSION for module in modules)}"


def test_the_readers_open_it(run, capfd):
    assert list(logbook.read_rows(run / "metrics.jsonl")) == read_rows(run)
    assert glassloop.load_config(run / "config.yaml").rollout.stop == ["a", "e", "i"]
    assert main(["diagnose", "run", "--json"]) == 0
    found, stored = json.loads(capfd.readouterr().out), (run / "findings.json").read_text()
    assert found.keys() >= json.loads(stored).keys() - {"format_version"}
    assert main(["show", "run", "--step", "2"]) == 0
    assert capfd.readouterr().out.count("\n  repetition ") == 6
    assert main(["report", "run"]) == 0 and "Row 1" in (run / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("changed", [[], ["train.zero_stage=3"]], ids=["same", "resharded"])
def test_it_exports_and_resumes_to_the_step_that_it_had_taken(run, changed):
    assert main(["export", "run/checkpoints/step_000002", "out"]) == 0
    assert torch.equal(weights("out"), weights(run / "checkpoints/step_000002"))
    metrics, samples = untimed(read_steps(run))[3], read_samples(run, 3)
    assert main(["train", "run/config.yaml", "run.dir=run", "run.resume=true", *changed]) == 0
    again = untimed(read_steps(run))[3]
    assert {key: again[key] for key in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-4)
    for key in ("group_id", "response_ids", "policy_version"):
        assert [s[key] for s in read_samples(run, 3)] == [s[key] for s in samples]
    assert any(min(s["policy_version"]) < 2 for s in samples)
