"""Logs to wandb. Only this module imports the library, and only if the run uses it."""

import html
import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from glassloop import signals
from glassloop.configs.schema import Config, RunConfig
from glassloop.dependencies import fix_for
from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics import logbook
from glassloop.metrics.batch import in_pieces
from glassloop.metrics.diagnosis.finding import Finding
from glassloop.metrics.families import METRICS
from glassloop.metrics.trajectories import READABLE
from glassloop.text import shortened

log = logging.getLogger(__name__)

START_S = 15.0  # The wait for the server at the start, unless WANDB_INIT_TIMEOUT sets another.
ANSWER_S = 60.0  # The wait for wandb's local service, which queues uploads for the server.
STOPPING_S = 5.0  # That wait, once a signal has come.
FINISH_S = 300  # The wait for the last uploads. `wandb sync` can send what is left later.
TABLE_CHARACTERS = 16_000_000
ANSWER_CHARACTERS = 20_000  # A longer answer holds tests, which each sample's row would repeat.
# The x-axis of each section's charts. Sections that are not named here use `step`.
_AXES = dict.fromkeys(("rollout", "reward", "response_stats"), "rollout/step") | dict.fromkeys(
    ("train", "policy_shift", "train_inference_mismatch", "optimization", "grpo_loss", "gkd"),
    "train/step",
)
# The keys of metrics.jsonl that have a copy under `best/`: validation's main accuracies.
_ACCURACY = re.compile(r"val-core/.+/acc/(mean@\d+|(best|maj)@\d+/mean)")
_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "off"}  # wandb's names, and ours


def wandb_mode(run: RunConfig) -> str:
    """Resolve `run.wandb` to `online`, `offline` or `off`."""
    mode: str = run.wandb
    if mode == "auto":
        mode = _MODES.get(os.environ.get("WANDB_MODE", ""), mode)
    if mode != "off" and not find_spec("wandb"):
        raise UserError(f"Set run.wandb=off, or install wandb. {fix_for('wandb')}")
    if mode in ("off", "offline"):
        return mode
    preferred, has_key = _ask_wandb()
    if mode == "auto":
        return _MODES.get(preferred, "online" if has_key else "offline")
    if not has_key:
        raise UserError(
            "run.wandb is online, but there is no key. Run `wandb login`, set WANDB_API_KEY, "
            "or set run.wandb=offline."
        )
    return mode


def _ask_wandb() -> tuple[str, bool]:
    """The mode in wandb's own settings, as `wandb offline` sets it, and whether it finds a key."""
    # These two modules are private. The public `wandb.setup` starts a process, and `wandb.login`
    # calls the server and rewrites the user's settings file. Every rank runs this check.
    import wandb
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib import wbauth

    # A malformed setting or key does not stop training: `wandb.init` reports it in a warning.
    try:
        settings = wandb_setup.singleton().settings
    except (ValueError, wandb.Error):
        wandb.teardown()  # wandb would otherwise go on with the settings that it had read so far.
        return "online", True
    try:
        key = wbauth.authenticate_session(
            host=settings.base_url, source="glassloop", prompt=False, update_session=False
        )
    except (ValueError, wandb.Error):
        return settings.mode, True
    return settings.mode, key is not None


class WandbSink:
    def __init__(self, config: Config, folder: Path, online: bool, resuming: bool) -> None:
        import wandb

        kept_id = folder / "wandb" / "run_id.txt"
        earlier = kept_id.read_text().strip() if resuming and kept_id.exists() else None
        self._wandb, self._online = wandb, online
        try:
            self._run = self._start(config, folder, earlier)
        except Exception as error:
            if not online:
                raise
            _release(earlier)
            self._online = False
            self._run = self._start(config, folder, earlier)
            cause = str(error).partition("\nConsider")[0]  # The rest is advice on `wandb.init`.
            log.warning(
                f"wandb cannot start online, so this run logs offline: {cause}\n"
                f"Upload it later with `wandb sync {Path(self._run.dir).parent}`."
            )
        replace_text(kept_id, self._run.id)
        self.state = f"online, at {self._run.url}" if self._online else "offline"
        self._run.define_metric("format_version", hidden=True)
        self._run.define_metric("num_turns", step_metric="rollout/step")
        # wandb's summary holds each key's last value. Copies under `best/` keep the highest.
        self._run.define_metric("best/*", step_metric="step", summary="max", hidden=True)
        sections = {name.split("/")[0] for m in METRICS for name in (m.name, *m.aliases)}
        for section in sorted(sections | {"val-core", "val-aux", "val-cap", "custom"}):
            self._run.define_metric(f"{section}/*", step_metric=_AXES.get(section, "step"))

    def _start(self, config: Config, folder: Path, run_id: str | None) -> Any:
        # The default project counts as unset, since a saved config holds every key.
        project = config.run.project
        if project == RunConfig().project:
            project = os.environ.get("WANDB_PROJECT") or project
        return self._wandb.init(
            project=project,
            name=config.run.name or os.environ.get("WANDB_NAME") or folder.resolve().name,
            dir=folder,
            config=config.model_dump(mode="json"),
            mode="online" if self._online else "offline",
            reinit="create_new",
            id=run_id,
            resume="allow" if run_id else None,
            settings=self._wandb.Settings(
                console="off",
                silent=True,
                init_timeout=os.environ.get("WANDB_INIT_TIMEOUT", START_S),
                finish_timeout=FINISH_S,
            ),
        )

    def restore_best(self, rows: Iterable[logbook.MetricsRow]) -> None:
        """Log the highest accuracies of a run's earlier rows. wandb forgets them at a resume."""
        best: dict[str, float] = {}
        for row in filter(logbook.is_validation, rows):
            best["step"] = int(row["step"])
            for key in filter(_ACCURACY.fullmatch, row):
                best[f"best/{key}"] = max(row[key], best.get(f"best/{key}", row[key]))
        if best:
            self.log(best, best_of=())

    def log(self, row: Mapping[str, float], best_of: Sequence[str]) -> None:
        # The step goes in as a field. Given `step=`, wandb drops any row older than the newest.
        with _bounded(ANSWER_S):
            self._run.log({**row, **{f"best/{key}": row[key] for key in best_of}})

    def log_table(self, name: str, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """wandb copies a table's text twice, so a long one goes on under `name_2` and so on."""
        cells = ([_cell(key, row[key]) for key in READABLE] for row in rows)
        for number, part in enumerate(in_pieces(cells, _characters, TABLE_CHARACTERS), 1):
            table = self._wandb.Table(list(READABLE), part)
            with _bounded(ANSWER_S):
                self._run.log({"step": step, name if number == 1 else f"{name}_{number}": table})

    def alert(self, finding: Finding) -> None:
        # wandb drops an alert whose title it has just sent, and refuses one of 64 characters.
        state = finding.severity if finding.passed is None else "passed"
        title = f"{state}: {finding.rule} {finding.subject}".strip()[:63]
        text = html.escape(finding.news, quote=False)[:4000]  # Slack and mail would read markup
        with _bounded(ANSWER_S):
            self._run.alert(
                title, text, {"warning": "WARN", "critical": "ERROR"}.get(state, "INFO")
            )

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


def _cell(key: str, value: Any) -> Any:
    return shortened(value, ANSWER_CHARACTERS) if key == "answer" and value else value


def _characters(cells: list[Any]) -> int:
    return sum(len(cell) for cell in cells if isinstance(cell, str))


def _release(run_id: str | None) -> None:
    """Free the id of a run that failed to start, or wandb refuses it as "in use" offline too."""
    # This is private. The public `wandb.teardown` would end the process's other runs, and it frees
    # nothing in a sweep, where the service belongs to the agent.
    from wandb.sdk import wandb_setup

    session = wandb_setup.singleton()
    for held in {run_id, session.settings.run_id} - {None}:
        session.ensure_service().inform_finish(held)


@contextmanager
def _bounded(seconds: float) -> Iterator[None]:
    """Kill wandb's service if a call takes too long. The call then fails instead of hanging."""

    def end_service() -> None:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()

    def watch() -> None:
        deadline = time.monotonic() + seconds
        while not answered.wait(signals.CHECK_S):
            if signals.pending() and seconds <= ANSWER_S:  # A stop's save waits for this call.
                deadline = min(deadline, time.monotonic() + STOPPING_S)
            if time.monotonic() > deadline:
                end_service()
                break

    answered = threading.Event()
    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        answered.set()
