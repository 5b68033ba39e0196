"""Decides what the names in a row's tests stand for. The program has no say in that."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from typing import NamedTuple

from glassloop.rollout.rewards.code_tests import UNPARSABLE

# As on LeetCode, these modules and the members of the first group can be used without an import.
MEMBERS_OF = ("typing", "collections", "functools", "itertools", "heapq", "bisect", "math", "copy")
MODULES = (*MEMBERS_OF, "operator", "random", "re", "string", "sys", "json", "datetime")


@cache
def _library() -> dict[str, list[str]]:
    paths = {
        name: [module.__name__, name]
        for module in map(import_module, MEMBERS_OF)
        for name in getattr(module, "__all__", dir(module))
    }
    paths |= {module: [module] for module in MODULES}
    return {n: path for n, path in paths.items() if n[0] != "_" and n not in vars(builtins)}


def missing_imports(source: str) -> dict[str, list[str]]:
    """For each usual library name that the code does not define, its module and its name there."""
    read, bound = _globals(source)
    return _paths(read - bound)


def _paths(names: set[str]) -> dict[str, list[str]]:
    return {name: _library()[name] for name in names & _library().keys()}


class Names(NamedTuple):
    """Any other name that neither the tests nor Python define comes from the program."""

    imports: dict[str, list[str]]  # the library names that the tests use without an import
    own: set[str]  # these come from the program, even if Python or the preamble has them
    optional: bool = False  # whether Python's are used where the program lacks one of those


@lru_cache(maxsize=32)
def sort_names(source: str, preamble: str, function: str | None) -> Names:
    read, bound = _globals(source)
    free = read - bound - _globals(preamble)[1]
    imports = _paths(free)
    modules = {name for name in free & sys.stdlib_module_names if f"{name}." in source}
    imports |= {name: [name] for name in modules if not re.search(rf"(?<![\w.]){name}\(", source)}
    if function:
        entry = function.partition(".")[0].partition("(")[0]  # as in `Solution().total`
        return Names(imports, {entry, *_unfinished(ast.parse(preamble))})
    # With no entry point, a task may still ask for a function called `sum`, or a variable called
    # `count`. An assert that would otherwise test nothing of the program gives that away.
    tests, standard = ast.parse(source), free & {*imports, *vars(builtins)}
    nodes = list(ast.walk(tests))
    checks = [node.test for node in nodes if isinstance(node, ast.Assert)]
    results = _results(nodes, {name for name in free - standard if not name[0].isupper()})
    own: set[str] = set()
    for check in checks:
        if _read(check) <= standard:
            own |= _innermost([check], standard) or _read(check) & imports.keys()
        elif not _read(check) & results and not re.search(r"[\w)]\.[^\W\d]", ast.unparse(check)):
            own |= _innermost([check], {*imports})
    if free - standard or re.search(r"\bimport solution\b|\bsolution import [^*]", source):
        return Names(imports, own, optional=True)
    guess = own or _innermost([tests], {*imports}) or _innermost([*checks, tests], standard)
    return Names(imports, guess)


def _results(nodes: list[ast.AST], functions: set[str]) -> set[str]:
    """The program's functions, and the variables that may hold what they return."""
    found = functions | {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.For | ast.With | ast.FunctionDef):
            names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
            if names & found:
                found |= {*names, getattr(node, "name", "")} - _library().keys()
    return found


def _innermost(trees: Iterable[ast.AST], names: set[str]) -> set[str]:
    """The one of these names that is called first, as `sum` in `abs(sum(1, 2) - 3)`."""
    for tree in trees:
        calls = [
            ((node.end_lineno, node.end_col_offset), node.func.id)
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
            if node.func.id in names
        ]
        if calls:
            return {min(calls)[1]}
    return set()


def _unfinished(preamble: ast.Module) -> Iterator[str]:
    """The functions and classes whose bodies the preamble leaves to the program."""
    for statement in preamble.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(
            isinstance(node, ast.FunctionDef) and all(map(_is_placeholder, node.body))
            for node in ast.walk(statement)
        ):
            yield statement.name


def _is_placeholder(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            return True
    return ast.unparse(statement).startswith("raise NotImplementedError")


def _read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _globals(source: str) -> tuple[set[str], set[str]]:
    """The global names that the code reads, and those that it binds. Empty if it is not Python."""
    scopes = []
    with suppress(*UNPARSABLE), warnings.catch_warnings(action="ignore"):
        scopes.append(symtable.symtable(source, "code", "exec"))
    symbols: list[symtable.Symbol] = []
    for scope in scopes:
        scopes += scope.get_children()
        symbols += [symbol for symbol in scope.get_symbols() if symbol.is_global()]
    read = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    return read, {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
