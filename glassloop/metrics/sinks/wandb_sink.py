"""Logs to wandb. Only this module imports the library, and only if the run uses it."""

import html
import netrc
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from glassloop.configs.schema import Config, RunConfig
from glassloop.dependencies import fix_for
from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics.diagnosis.finding import Finding
from glassloop.metrics.families import METRICS
from glassloop.metrics.trajectories import READABLE

ANSWER_S = 60.0  # The wait for wandb's local service, which queues uploads for the server.
FINISH_S = 300  # The wait for the last uploads. `wandb sync` can send what is left later.
# The x-axis of each section's charts. Sections that are not named here use `step`.
_AXES = dict.fromkeys(("rollout", "reward", "response_stats"), "rollout/step") | dict.fromkeys(
    ("train", "policy_shift", "train_inference_mismatch", "optimization", "grpo_loss", "gkd"),
    "train/step",
)


def wandb_mode(run: RunConfig) -> str:
    """Resolve `run.wandb` to `online`, `offline` or `off`."""
    mode: str = run.wandb
    if mode == "auto":
        asked = {"offline": "offline", "disabled": "off"}.get(os.environ.get("WANDB_MODE", ""))
        mode = asked or ("online" if _has_key() else "offline")
    if mode != "off" and not find_spec("wandb"):
        raise UserError(f"Set run.wandb=off, or install wandb. {fix_for('wandb')}")
    if mode == "online" and not _has_key():
        raise UserError(
            "run.wandb is online, but there is no key. Run `wandb login`, set WANDB_API_KEY, "
            "or set run.wandb=offline."
        )
    return mode


def _has_key() -> bool:
    """Whether there is a key in the environment, or in the file that `wandb login` writes."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


class WandbSink:
    def __init__(self, config: Config, folder: Path, online: bool, resuming: bool) -> None:
        import wandb

        kept_id = folder / "wandb" / "run_id.txt"
        earlier = kept_id.read_text().strip() if resuming and kept_id.exists() else None
        self._wandb = wandb
        self._run = wandb.init(
            project=config.run.project,
            name=config.run.name or folder.resolve().name,
            dir=folder,
            config=config.model_dump(mode="json"),
            mode="online" if online else "offline",
            reinit="create_new",
            id=earlier,
            resume="allow" if earlier else None,
            settings=wandb.Settings(console="off", silent=True, finish_timeout=FINISH_S),
        )
        replace_text(kept_id, self._run.id)
        self.url = self._run.url if online else None
        self._run.define_metric("format_version", hidden=True)
        self._run.define_metric("num_turns", step_metric="rollout/step")
        # wandb's summary holds each key's last value. Copies under `best/` keep the highest.
        self._run.define_metric("best/*", step_metric="step", summary="max", hidden=True)
        sections = {name.split("/")[0] for m in METRICS for name in (m.name, *m.aliases)}
        for section in sorted(sections | {"val-core", "val-aux", "custom"}):
            self._run.define_metric(f"{section}/*", step_metric=_AXES.get(section, "step"))

    def log(self, row: Mapping[str, float], best_of: Sequence[str]) -> None:
        # The step goes in as a field. Given `step=`, wandb drops any row older than the newest.
        with _bounded(ANSWER_S):
            self._run.log({**row, **{f"best/{key}": row[key] for key in best_of}})

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        table = self._wandb.Table(list(READABLE), [[row[key] for key in READABLE] for row in rows])
        with _bounded(ANSWER_S):
            self._run.log({"step": rows[0]["step"], name: table})

    def alert(self, finding: Finding) -> None:
        # wandb drops an alert whose title it has just sent, and refuses one of 64 characters.
        title = f"{finding.severity}: {finding.rule} {finding.subject}".strip()[:63]
        text = html.escape(str(finding), quote=False)[:4000]  # Slack and mail would read markup
        with _bounded(ANSWER_S):
            self._run.alert(title, text, ("INFO", "WARN", "ERROR")[finding.gravity])

    def close(self, failed: bool) -> None:
        try:
            with _bounded(ANSWER_S):
                self._run.status()
            with _bounded(FINISH_S + ANSWER_S):
                self._run.finish(exit_code=int(failed))
        except Exception:
            with suppress(Exception, SystemExit):  # Without this, wandb raises again at exit.
                self._wandb.teardown()
            raise


@contextmanager
def _bounded(seconds: float) -> Iterator[None]:
    """Kill wandb's service if a call takes too long. The call then fails instead of hanging."""

    def end_service() -> None:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()

    timer = threading.Timer(seconds, end_service)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
