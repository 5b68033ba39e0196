"""Puts the objects that were given to `glassloop.train` in place of their settings."""

import sys
from collections.abc import Mapping
from itertools import count
from os import PathLike, fspath
from typing import Any

from glassloop.configs.loader import checked_config
from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.user_code import GIVEN


def with_objects(
    config: Config, data: Any, eval_data: Any, reward: Any
) -> tuple[Config, dict[str, Any]]:
    """A config that has a name for each object, and the objects by those names."""
    if not isinstance(config, Config):
        raise UserError(
            f"config must be a glassloop.Config, not {type(config).__name__}. Make one with "
            "glassloop.load_config(FILE_OR_RECIPE, ['key=value', ...])."
        )
    objects: dict[str, Any] = {}
    if data is None and eval_data is None and reward is None:
        return config, objects
    tree = config.model_dump()
    for key, argument, rows in (("train", "data", data), ("eval", "eval_data", eval_data)):
        if rows is not None:
            tree["data"][key] = _data_names(argument, rows, objects)
    if reward is not None:
        tree["reward"]["name"] = _reward_names(reward, objects)
    return checked_config(tree), objects


def _data_names(argument: str, rows: Any, objects: dict[str, Any]) -> list[str]:
    items = rows if isinstance(rows, list | tuple) else [rows]
    if not items:
        raise UserError(f"{argument} has no rows.")
    if all(isinstance(item, str | PathLike) for item in items):
        return list(map(fspath, items))
    datasets = sys.modules.get("datasets")  # Whoever has a Dataset has imported the library.
    if datasets and isinstance(rows, datasets.DatasetDict):
        raise UserError(f"{argument} holds the splits {', '.join(rows)}. Pass one of them.")
    if datasets and isinstance(rows, datasets.Dataset):
        if not len(rows):
            raise UserError(f"{argument} has no rows.")
    elif items is not rows:
        raise UserError(
            f"{argument} must be a datasets.Dataset or a list of dicts, not {type(rows).__name__}."
        )
    else:
        for number, row in enumerate(items, 1):
            if not isinstance(row, Mapping):
                raise UserError(
                    f"{argument}, row {number}: each row must be a dict, such as "
                    f"{{'prompt': ..., 'answer': ...}}, not {type(row).__name__}."
                )
    objects[GIVEN + argument] = rows
    return [GIVEN + argument]


def _reward_names(reward: Any, objects: dict[str, Any]) -> dict[str, Any]:
    parts = reward if isinstance(reward, list | tuple) else [reward]
    weights = reward.items() if isinstance(reward, Mapping) else [(part, 1.0) for part in parts]
    named: dict[str, Any] = {}
    for part, weight in weights:
        if isinstance(part, str):
            name = part
        elif callable(part):
            inner = getattr(part, "func", part)  # of a functools.partial
            label = str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
            names = (GIVEN + label + (f"_{n}" if n > 1 else "") for n in count(1))
            objects[name := next(name for name in names if name not in objects)] = part
        else:
            raise UserError(
                "reward must be a callable, a list of them, or a dict from callables to weights, "
                f"and cannot hold {type(part).__name__}."
            )
        named[name] = weight
    return named
