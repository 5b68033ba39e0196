"""From a reward's name to its function."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from glassloop.errors import UserError, did_you_mean

BUILT_IN = {
    "math": "glassloop.rollout.rewards.maths:math_reward",
    "choice": "glassloop.rollout.rewards.choice:choice_reward",
    "exact": "glassloop.rollout.rewards.exact:exact_reward",
    "basics": "glassloop.rollout.data.tasks:basics_reward",
}


def load_reward(name: str) -> Callable[..., Any]:
    """The function behind a built-in name, `path.py:callable` or `package.module:callable`."""
    where, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    if not where or not attribute:
        raise UserError(
            f"There is no reward called {name!r}.{did_you_mean(name.lower(), BUILT_IN)} "
            f"Use one of {', '.join(BUILT_IN)}, or name your own function as path.py:callable."
        )
    module = _import(where)
    function = getattr(module, attribute, None)
    if not callable(function):
        others = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(
            f"{where} has no function called {attribute!r}.{did_you_mean(attribute, others)} "
            f"Define it there as `def {attribute}(response, answer, row)`, or name another."
        )
    try:
        inspect.signature(function).bind(response="", answer=None, row={})
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The reward {name} cannot be called with the keywords response, answer and row "
            f"({error}). Define it as `def {attribute}(response, answer, row)`."
        ) from None
    return function


def _import(where: str) -> ModuleType:
    is_file = where.endswith(".py") or "/" in where
    path = Path(where).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(
            f"The reward file {where} does not exist (looked for {path}). "
            "Give its full path, or its path from the current folder."
        )
    try:
        return _import_file(path) if is_file else import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {where} for a reward failed with {type(error).__name__}: {error}. "
            "Correct its name or its code, or install what it needs."
        ) from None


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # A name of its own, so that two files called reward.py, or one called math.py, can load.
    name = f"glassloop_reward_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
