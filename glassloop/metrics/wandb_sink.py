"""wandb. No other module imports it, and this one only when it is on."""

import html
import netrc
import os
import re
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

ANSWER_S = 60.0  # for wandb's local service, which queues what the server has yet to take
FINISH_S = 300  # for the last uploads. `wandb sync` sends what a server that is away did not get.
# Every other section is drawn against `step`.
_AXES = {
    "train/step": (
        "train",
        "policy_shift",
        "train_inference_mismatch",
        "optimization",
        "grpo_loss",
        "gkd",
    ),
    "rollout/step": ("rollout", "reward", "response_stats"),
}


def wandb_mode(run: RunConfig) -> str:
    """`online`, `offline` or `off`."""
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
    """In the environment, or where `wandb login` puts it."""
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
        self._table = wandb.Table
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
        for axis, sections in _AXES.items():
            for section in sections:
                self._run.define_metric(f"{section}/*", step_metric=axis)
        self._run.define_metric("num_turns", step_metric="rollout/step")
        # A summary holds each key's last value, as verl's does; `best/` keeps the highest.
        self._run.define_metric("best/*", step_metric="step", summary="max", hidden=True)
        for section in _other_sections():
            self._run.define_metric(f"{section}/*", step_metric="step")

    def log(self, row: Mapping[str, float]) -> None:
        core = [key for key in row if re.fullmatch(r"val-core/.*(?<!/std)(?<!/loss)", key)]
        # The step is a field: given as `step=`, wandb drops any row that is behind the newest.
        with _bounded(ANSWER_S):
            self._run.log({**row, **{f"best/{key}": row[key] for key in core}})

    def log_table(self, name: str, columns: list[str], rows: Sequence[Mapping[str, Any]]) -> None:
        table = self._table(columns=columns, data=[[row[key] for key in columns] for row in rows])
        with _bounded(ANSWER_S):
            self._run.log({"step": rows[0]["step"], name: table})

    def alert(self, finding: Finding) -> None:
        # wandb drops an alert whose title it has just sent, and refuses one of 64 characters.
        title = f"{finding.severity}: {finding.rule} {finding.subject}".strip()[:63]
        text = html.escape(str(finding), quote=False)[:4000]  # Slack and mail would read markup
        with _bounded(ANSWER_S):
            self._run.alert(title, text, ("INFO", "WARN", "ERROR")[finding.gravity])

    def close(self, failed: bool) -> None:
        import wandb

        try:
            with _bounded(ANSWER_S):
                self._run.status()
            with _bounded(FINISH_S + ANSWER_S):
                self._run.finish(exit_code=int(failed))
        except Exception:
            with suppress(Exception, SystemExit):  # else it fails again, loudly, at exit
                wandb.teardown()
            raise


@contextmanager
def _bounded(seconds: float) -> Iterator[None]:
    """wandb's calls wait for ever on a service that hangs, but fail on one that has ended."""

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


def _other_sections() -> list[str]:
    names = [name for metric in METRICS for name in (metric.name, *metric.aliases)]
    sections = {name.split("/")[0] for name in names} | {"val-core", "val-aux", "custom"}
    return sorted(sections.difference(*_AXES.values()))
