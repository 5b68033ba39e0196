"""Validate a model on data.eval, and write metrics.jsonl and the trajectories to run.dir."""

from argparse import Namespace

from glassloop.scripts._config import add_config_arguments, read_config
from glassloop.trainer.launch import evaluate

add_arguments = add_config_arguments


def run(args: Namespace) -> None:
    evaluate(read_config(args))
