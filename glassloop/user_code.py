"""Imports the functions and classes that a config names as `path.py:callable`."""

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


def split_name(name: str, what: str) -> tuple[str, str]:
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise UserError(f"{name!r} names no function. Write {what} as path.py:callable.")
    return where, attribute


@cache
def load_hook(name: str, key: str, *parameters: str) -> Callable[..., Any]:
    """The function that the setting `key` names, which is called with these, by position."""
    where, attribute = split_name(name, key)
    definition = f"def {attribute}({', '.join(parameters)})"
    function = load_callable(where, attribute, key, definition)
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise UserError(f"{key} cannot call {name} ({error}). Write `{definition}`.") from None
    return function


def load_callable(where: str, attribute: str, kind: str, definition: str) -> Callable[..., Any]:
    """From a file or a module. `kind` and `definition` say in a message what was wanted."""
    module = _import(where, kind)
    found = getattr(module, attribute, None)
    if not callable(found):
        others = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(
            f"{where} has no function called {attribute!r}.{did_you_mean(attribute, others)} "
            f"Define it there as `{definition}`, or name another."
        )
    return found


def _import(where: str, kind: str) -> ModuleType:
    is_file = where.endswith(".py") or "/" in where
    path = Path(where).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(
            f"The {kind} file {where} does not exist (looked for {path}). "
            "Give its full path, or its path from the current folder."
        )
    try:
        return _import_file(path) if is_file else import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {where} for the {kind} failed with {type(error).__name__}: {error}. "
            "Correct its name or its code, or install what it needs."
        ) from None


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # A name of its own, so that two files called reward.py, or one called math.py, can load.
    name = f"glassloop_user_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
