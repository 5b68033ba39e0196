"""The real wandb client, online against a server on loopback."""

import json
import logging
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import wandb
from support.runs import wandb_history, wandb_records
from support.wandb_server import KEY, WandbServer

from glassloop.configs.loader import load_config
from glassloop.configs.schema import ObjectiveConfig
from glassloop.errors import UserError
from glassloop.metrics import logbook, validation
from glassloop.metrics.sinks import wandb_sink
from glassloop.metrics.sinks.dashboards import Dashboards
from glassloop.metrics.sinks.guard import Guard
from glassloop.metrics.splits import Categories
from glassloop.trajectory import Grade, Group, Problem, Trajectory

ACCURACY = "val-core/sums/acc/mean@1"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch, caplog):
    """wandb reads its settings once for each session, so every test gets a new session."""
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        monkeypatch.delenv(name)
    server = WandbServer()
    set_variables(monkeypatch, BASE_URL=server.url, ERROR_REPORTING="false", API_KEY=KEY)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "glassloop")
    yield server
    wandb.teardown()
    server.stop()


def set_variables(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def mode(*settings):
    return wandb_sink.wandb_mode(load_config("quickstart", settings).run)


def log_run(folder, accuracies, *settings, first_step=0):
    """Write one validation a step, as the reporter does."""
    dashboards = Dashboards(load_config("quickstart", settings), folder, Guard())
    with dashboards.opened(first_step, resuming=first_step > 0):
        for step, accuracy in enumerate(accuracies, first_step):
            row = {"step": step, ACCURACY: accuracy, "timing_s/testing": 1.0}
            logbook.append_row(folder / logbook.NAME, row)
            dashboards.log(row, [ACCURACY])


def test_a_run_is_online_after_wandb_login(server, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    assert mode() == "offline"
    with pytest.raises(UserError, match="wandb login"):
        mode("run.wandb=online")
    login = [sys.executable, "-m", "wandb", "login", "--no-verify", KEY]
    subprocess.run(login, check=True, capture_output=True)
    log_run(tmp_path, [0.25, 0.5])
    ((run_id, run),) = server.runs.items()
    assert (run["project"], run["displayName"], run["exitcode"]) == ("glassloop", tmp_path.name, 0)
    assert [row[ACCURACY] for row in run["history"]] == [0.25, 0.5]
    assert json.loads(run["config"])["run"]["value"]["seed"] == 0
    assert f"wandb is online, at {server.url}/me/glassloop/runs/{run_id}." in caplog.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [("", "online"), ("mode = offline", "offline"), ("mode = disabled", "off")],
)
def test_wandb_s_settings_file_gives_the_key_and_the_mode(tmp_path, monkeypatch, line, expected):
    monkeypatch.delenv("WANDB_API_KEY")
    set_variables(monkeypatch, CONFIG_DIR=str(tmp_path))
    (settings := tmp_path / "settings").write_text(text := f"[default]\napi_key = {KEY}\n{line}")
    assert (mode(), mode("run.wandb=online")) == (expected, "online")
    assert settings.read_text() == text and "WANDB_SERVICE" not in os.environ


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("online", "online"), ("offline", "offline"), ("dryrun", "offline"), ("disabled", "off")],
)
def test_wandb_mode_decides_only_auto(monkeypatch, variable, expected):
    set_variables(monkeypatch, MODE=variable)
    assert [mode(f"run.wandb={m}") for m in ("auto", "online", "off")] == [
        expected,
        "online",
        "off",
    ]


def test_a_malformed_variable_is_left_for_the_start_to_report(server, monkeypatch):
    set_variables(monkeypatch, MODE="sometimes")
    assert mode() == "online"
    set_variables(monkeypatch, MODE="online")
    assert wandb.setup().settings.mode == "online" and wandb.setup().settings.base_url == server.url


def test_variables_name_the_run_unless_the_config_does(server, tmp_path, monkeypatch):
    set_variables(monkeypatch, PROJECT="p", NAME="n", ENTITY="team", RUN_GROUP="g", TAGS="a,b")
    log_run(tmp_path, [])
    log_run(tmp_path, [], "run={project: mine, name: own}")
    fields = "project", "displayName", "entity", "groupName", "tags"
    assert [[run[field] for field in fields] for run in server.runs.values()] == [
        ["p", "n", "team", "g", ["a", "b"]],
        ["mine", "own", "team", "g", ["a", "b"]],
    ]


def test_a_sweep_decides_the_project_and_the_id(server, tmp_path, monkeypatch):
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\ntrain.lr: {value: 0.5}")
    set_variables(monkeypatch, SWEEP_ID="s", RUN_ID="t", PROJECT="p", SWEEP_PARAM_PATH="trial.yaml")
    log_run(tmp_path, [0.5], "train.lr=0.5", "run.project=mine")
    run = server.runs["t"]
    assert (run["sweep"], run["project"], run["summary"][ACCURACY]) == ("s", "p", 0.5)
    config = json.loads(run["config"])
    assert config["train.lr"]["value"] == config["train"]["value"]["lr"] == 0.5


@pytest.mark.parametrize(("later", "best"), [([], 0.75), ([0.5], 0.75), ([1.0], 1.0)])
def test_a_resume_keeps_the_id_and_the_best_accuracy(server, tmp_path, monkeypatch, later, best):
    set_variables(monkeypatch, RUN_ID="first")
    log_run(tmp_path, [0.25, 0.75, 0.5])
    wandb.teardown()
    set_variables(monkeypatch, RUN_ID="second")
    log_run(tmp_path, later, first_step=3)
    assert list(server.runs) == ["first"]
    run = server.runs["first"]
    assert run["summary"][f"best/{ACCURACY}"] == {"max": best}
    assert [row[ACCURACY] for row in run["history"] if ACCURACY in row] == [0.25, 0.75, 0.5, *later]


def test_a_resume_in_a_new_folder_has_no_earlier_rows(server, tmp_path, caplog):
    log_run(tmp_path, [0.5], first_step=3)
    (run,) = server.runs.values()
    assert len(run["history"]) == 1 and "Cannot" not in caplog.text


def test_a_resume_restores_the_keys_that_validation_calls_its_accuracies(tmp_path):
    empty = np.zeros(0)
    grades = [Grade(n % 2, n % 2 == 1, str(n % 2)) for n in range(4)]
    samples = [
        Trajectory(0, "", empty, empty, empty, "stop", 0, grade=g, reward=g.score) for g in grades
    ]
    group = Group("g", Problem("0", "openai/gsm8k", "easy", "", None, {}), empty, samples)
    found = validation.validate([group], Categories(["easy"], 20), ObjectiveConfig(), graded=True)
    logbook.append_row(tmp_path / logbook.NAME, {"step": 0, "timing_s/testing": 1} | found.metrics)
    log_run(tmp_path, [], "run.wandb=offline", first_step=1)
    (row,) = wandb_history(tmp_path)
    best = {key.removeprefix("best/") for key in row if key.startswith("best/")}
    assert best == set(found.accuracies) and len(best) == 3


@pytest.mark.parametrize("fault", ["stopped", "overloaded", "wrong key", "malformed key"])
def test_a_run_that_cannot_start_online_logs_offline(server, tmp_path, monkeypatch, caplog, fault):
    log_run(tmp_path, [0.75])
    (run_id,) = server.runs
    wandb.teardown()
    monkeypatch.setattr(wandb_sink, "START_S", 0.5)
    if fault == "stopped":
        server.stop()
    elif fault == "overloaded":
        server.status = 503
    else:
        set_variables(monkeypatch, API_KEY="x" * (40 if fault == "wrong key" else 4))
    began = time.monotonic()
    log_run(tmp_path, [0.5], first_step=1)
    wandb.teardown()
    assert time.monotonic() - began < 10
    (folder,) = tmp_path.glob(f"wandb/offline-run-*-{run_id}")
    assert f"`wandb sync {folder}`" in caplog.text and "wandb is offline." in caplog.text
    assert [row[f"best/{ACCURACY}"] for row in wandb_history(tmp_path)] == [0.75, 0.5]


def test_a_sweep_s_trial_keeps_its_id_when_the_server_is_away(server, tmp_path, monkeypatch):
    set_variables(monkeypatch, SWEEP_ID="s", RUN_ID="t", PROJECT="p", INIT_TIMEOUT="0.5")
    server.stop()
    log_run(tmp_path, [0.5])
    (run,) = [record.run for record in wandb_records(tmp_path) if record.HasField("run")]
    assert (run.run_id, run.sweep_id, run.project) == ("t", "s", "p")
