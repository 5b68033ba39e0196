"""Check that training works on this machine. With a config, also that its worst step fits."""

import json
import os
import shutil
import tempfile
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from glassloop.configs.schema import Config
from glassloop.console import library_output_to
from glassloop.credentials import redact
from glassloop.dependencies import mismatches
from glassloop.errors import UserError
from glassloop.scripts._config import names_config, read_config
from glassloop.text import printable

if TYPE_CHECKING:
    from glassloop.distributed import Cluster
    from glassloop.trainer.check.checklist import Check


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] key=value",
        help="as for glassloop train. Without a config, overrides such as model.dtype=float16 "
        "apply to a tiny model, and nothing is downloaded",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")


def run(args: Namespace) -> int:
    config = read_config(args) if names_config(args.settings) else None
    # Our own handles, which stay on the terminal while the libraries' output goes to a log.
    with _duplicate(1) as out, _duplicate(2) as err, library_output_to(None):
        from glassloop.distributed import join_cluster
        from glassloop.trainer.check import machine, tiny
        from glassloop.trainer.check.checklist import Checklist

        chosen = config or tiny.tiny_config(args.settings)
        cluster = join_cluster()
        folder = _make_folder(chosen, cluster, tiny=config is None)
        printer = _Printer(out, err, cluster.rank, args.json, machine.describe(cluster))
        try:
            if config is None:
                cluster.gather_or_raise(lambda: None if cluster.rank else tiny.write_models(folder))
                tiny.use_models(chosen, folder)
            with library_output_to(folder / f"rank{cluster.rank}.log"):
                Checklist(cluster, folder, printer.tell).run(chosen, tiny=config is None)
        finally:
            passed = all(check.ok for check in printer.checks)
            if passed and cluster.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
        printer.finish(folder)
        # torchrun ends every rank once one has failed, so the others wait for the first to print.
        if not printer.stopped:
            cluster.gather(None)
        elif cluster.size > 1:
            time.sleep(5 * bool(cluster.rank))
            os._exit(1)  # an orderly exit would wait for the collective that failed
    return 0 if passed else 1


def _duplicate(descriptor: int) -> TextIO:
    return open(os.dup(descriptor), "w", errors="backslashreplace")


def _make_folder(config: Config, cluster: "Cluster", tiny: bool) -> Path:
    """On the disk that a run would use, since all nodes must see it. run.dir is left alone."""
    one_node = len(set(cluster.gather(os.uname().nodename))) == 1
    saves = not tiny and (config.train.save_every or config.train.save_every_minutes)
    parent = None if one_node and not saves else Path.cwd()
    if config.run.dir:
        parents = Path(config.run.dir).expanduser().absolute().parents
        parent = next(folder for folder in parents if folder.is_dir())

    def make() -> Path:
        try:
            return Path(tempfile.mkdtemp(prefix="glassloop-check-", dir=parent))
        except OSError as error:
            raise UserError(f"Cannot make a folder: {error}. Set another run.dir.") from None

    def join() -> None:
        if not folder.is_dir():
            raise UserError(f"Not every node sees {folder}. Set run.dir to a path that all share.")

    folder = cluster.gather_or_raise(make if cluster.rank == 0 else Path)[0]
    cluster.gather_or_raise(join)
    return folder


class _Printer:
    """The first rank prints. Another speaks only of an error, which the first may not have met."""

    def __init__(
        self, out: TextIO, err: TextIO, rank: int, as_json: bool, machine: dict[str, str]
    ) -> None:
        self.checks: list[Check] = []
        self.stopped = False
        self._out, self._err, self._rank, self._as_json = out, err, rank, as_json
        self._machine = machine | {"warnings": " ".join(mismatches())}
        for name, text in self._machine.items():
            if text:
                self._say(f"{name.capitalize()}: {text}")

    def tell(self, check: "Check", stopped: bool) -> None:
        self.checks.append(check)
        self.stopped = stopped
        line = f"{'ok' if check.ok else 'FAIL':5}{check.name:15} {check.detail}"
        self._say(line)
        if stopped and self._rank:
            print(printable(redact(f"On rank {self._rank}: {line}")), file=self._err, flush=True)

    def finish(self, folder: Path) -> None:
        failed = [check.name for check in self.checks if not check.ok]
        if failed:
            rest = " The checks after that could not run." * self.stopped
            self._say(f"Failed: {', '.join(failed)}.{rest} The logs are in {folder}.")
        else:
            self._say(f"All {len(self.checks)} checks passed.")
        if self._as_json and not self._rank:
            checks = [asdict(check) | {"detail": redact(check.detail)} for check in self.checks]
            found = {
                "checks": checks,
                "machine": self._machine,
                "logs": str(folder) if failed else None,
            }
            print(json.dumps(found, indent=1), file=self._out, flush=True)

    def _say(self, text: str) -> None:
        if not (self._as_json or self._rank):
            print(printable(redact(text)), file=self._out, flush=True)
