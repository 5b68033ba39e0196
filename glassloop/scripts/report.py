"""Write report.html in the first run's folder. Several runs share its charts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.metrics.report.page import write_report
from glassloop.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dirs", type=Path, nargs="+", metavar="RUN_DIR")


def run(args: Namespace) -> None:
    folders = {folder.expanduser().resolve(): folder.expanduser() for folder in args.run_dirs}
    print(printable(f"The report is {write_report(list(folders.values()))}."))
