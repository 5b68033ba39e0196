"""Decides what the names in a row's tests stand for. The program has no say in that."""

import ast
import builtins
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib import import_module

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


def missing_imports(tree: ast.AST | None) -> dict[str, list[str]]:
    """For each usual library name that the code reads, its module and its name there."""
    return {name: _library()[name] for name in _read(tree) & _library().keys()} if tree else {}


@lru_cache(maxsize=32)
def sort_names(
    test_source: str, preamble_source: str, function: str | None
) -> tuple[list[str], list[str], dict[str, list[str]]]:
    """Three things: the names that come from the program even though Python or the preamble has
    them, those of them that the program need not define, and what the tests need imported."""
    tests, preamble = ast.parse(test_source), ast.parse(preamble_source)
    nodes = list(_walk(tests))
    free = _read(tests) - _bound(nodes) - _bound(_walk(preamble))
    called = {n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    dotted = {
        n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)
    }
    imports = {name: _library()[name] for name in free & _library().keys()}
    imports |= {name: [name] for name in (free & dotted & sys.stdlib_module_names) - called}
    standard = free & {*imports, *vars(builtins)}
    if function:
        entry = function.partition(".")[0].partition("(")[0]  # as in `Solution().total`
        return sorted({entry, *_unfinished(preamble)}), [], imports
    # A task may ask for a function called `sum` or `gcd`. An assert that would otherwise test
    # nothing of the program gives that away.
    checks = [node.test for node in nodes if isinstance(node, ast.Assert)]
    own = {n for check in checks if _read(check) <= standard for n in _innermost([check], standard)}
    if free - standard or any(
        isinstance(n, ast.ImportFrom) and n.module == "solution" for n in nodes
    ):
        return sorted(own), sorted(own), imports
    guess = own or _innermost([tests], {*imports}) or _innermost([*checks, tests], standard)
    return sorted(guess), [], imports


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


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it skips constants, which make up most of a long test."""
    nodes = [tree]
    for node in nodes:
        yield node
        children = node.elts if isinstance(node, ast.List) else ast.iter_child_nodes(node)
        nodes += [child for child in children if type(child) is not ast.Constant]


def _read(tree: ast.AST) -> set[str]:
    return {n.id for n in _walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.ExceptHandler(name=str(name)):
                names.add(name)
    return names
