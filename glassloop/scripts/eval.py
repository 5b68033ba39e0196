"""Validate a model, a run or a checkpoint on data.eval, and write the results to run.dir."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.configs.loader import load_config
from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.scripts._config import add_config_arguments, read_config
from glassloop.trainer.checkpoint.folder import newest_checkpoint
from glassloop.trainer.launch import evaluate

# A folder with one of these is a run, a model or an adapter. Any other may be named like a recipe.
MARKS = ("config.yaml", "config.json", "adapter_config.json")


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser, also="a run's folder, a checkpoint, ")


def run(args: Namespace) -> None:
    folder = Path(os.path.expanduser(args.settings[0])) if args.settings else None
    if folder and any(os.path.isfile(folder / name) for name in MARKS):
        evaluate(_config_of(folder.resolve(), args.settings[1:]))
    else:
        evaluate(read_config(args))


def _config_of(folder: Path, overrides: list[str]) -> Config:
    """The run's own config, with the weights that `folder` holds in place of its first ones."""
    run = next((f for f in [folder, *folder.parents][:3] if (f / "config.yaml").is_file()), None)
    if run is None:
        raise UserError(
            f"{folder} lies in no run's folder, so it has no config.yaml. Name a config too: "
            f"glassloop eval CONFIG model.name={folder}"
        )
    weights: Path | None = folder
    if folder == run:
        weights = run / "model" if (run / "model").is_dir() else newest_checkpoint(run, warn=True)
    if weights is None:
        raise UserError(f"{run} has neither a trained model nor a checkpoint.")
    own: dict[str, object] = {
        "name": str(weights),
        "adapter": None,
        "lora_rank": 0,
        "lora_targets": [],
    }
    if (weights / "adapter_config.json").is_file():
        own = {"adapter": str(weights), "lora_targets": []}
    return load_config(
        run / "config.yaml", [f"model={json.dumps(own, ensure_ascii=False)}", *overrides]
    )
