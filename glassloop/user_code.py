"""Imports the functions and classes that a config names as `path.py:callable`.

It also holds the objects that were given to `glassloop.train`, which a config names `<python>:...`.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from glassloop.errors import UserError, did_you_mean

GIVEN = "<python>:"
_given: dict[str, Any] = {}


@contextmanager
def giving(objects: Mapping[str, Any]) -> Iterator[None]:
    """During the block, each name stands for its object, and users' files are read anew."""
    load_callable.cache_clear()
    _import_file.cache_clear()
    _given.update(objects)
    try:
        yield
    finally:
        _given.clear()


def given(name: str) -> Any:
    if name not in _given:
        raise UserError(
            f"{name} stands for an object that was given to glassloop.train, and was not saved. "
            "Pass it again from Python, or name a file in its place."
        )
    return _given[name]


def pickled(names: Iterable[str]) -> dict[str, bytes]:
    """Those that are given objects, in a form that another process can load."""
    found = {}
    for name in (name for name in names if name.startswith(GIVEN)):
        import cloudpickle  # Unlike pickle, it copies functions from a notebook, and closures.

        function = given(name)
        try:
            found[name] = cloudpickle.dumps(function)
        except Exception as error:
            raise UserError(
                f"Rewards run in worker processes, and {name} cannot be copied to one: {error}. "
                "Make any client, lock or open file inside the function, or in the __init__ of a "
                "class that you pass in its place."
            ) from None
    return found


@cache  # a user's loss is looked up again for every chunk of tokens
def load_callable(
    name: str, key: str, *parameters: str, built_in: tuple[str, ...] = ()
) -> Callable[..., Any]:
    """Import `name`, the value of the setting `key`, and check that it takes any `parameters`."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        others = f"one of {', '.join(built_in)}, or to " * bool(built_in)
        raise UserError(
            f"There is nothing called {name!r}.{did_you_mean(name.lower(), built_in)} "
            f"Set {key} to {others}your own path.py:callable."
        )
    module = _import(where, key)
    definition = f"`def {attribute}({', '.join(parameters) or '...'})`"
    found = getattr(module, attribute, None)
    if not callable(found):
        callables = [other for other, value in vars(module).items() if callable(value)]
        raise UserError(
            f"{where} has no function called {attribute!r}.{did_you_mean(attribute, callables)} "
            f"Define it there as {definition}, or name another."
        )
    try:
        if parameters:
            inspect.signature(found).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name} cannot be called as {key} ({error}). Define it as {definition}."
        ) from None
    return found


def _import(where: str, key: str) -> ModuleType:
    is_file = where.endswith(".py") or "/" in where
    path = Path(where).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(
            f"The file {where} of {key} does not exist (looked for {path}). "
            "Give its full path, or its path from the current folder."
        )
    try:
        return _import_file(path) if is_file else import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {where} for {key} failed with {type(error).__name__}: {error}. "
            "Correct its name or its code, or install what it needs."
        ) from None


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # A unique module name lets two files called reward.py, or one called math.py, be loaded.
    name = f"glassloop_user_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
