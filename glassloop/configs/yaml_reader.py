"""Reads YAML into plain values, within limits of size and at a speed that suits a huge mistake.

PyYAML has two parsers. The one in Python takes seconds for each megabyte, so a long text goes to
libyaml. Each refuses a little that the other reads, such as `[a?b]` or an unknown directive.
"""

import gc
import re
from contextlib import suppress
from itertools import chain
from typing import Any

import yaml

from glassloop.errors import UserError
from glassloop.text import shortened

MAX_DEPTH, MAX_VALUES = 50, 100_000
LONG = 8192  # characters
# Any other unquoted value is text. The library would turn the run names 007 and 2025-01-31 into a
# number and a date.
UNQUOTED_TYPES = [
    (f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"))
    for tag, pattern in {
        "null": r"~|null|Null|NULL|",
        "bool": r"true|True|TRUE|false|False|FALSE",
        "int": r"[-+]?(0|[1-9][0-9_]*)",
        "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
        "merge": r"<<",
    }.items()
]
FAST, SLOW = getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader
ONLY_LIBYAML_MINDS = re.compile(r"unexpected ':'|a tab character where|directive|incompatible YAML")
# libyaml also refuses an emoji as JSON escapes it, so this private character hides the backslash.
MASK = "\U0010fffd"
SURROGATE = re.compile(r"\\\\|\\(?=u[dD][89a-fA-F])")


def parse(text: str, what: str, fix: str) -> Any:
    """The value of a YAML text. An error calls the text `what`, and ends with the `fix`."""
    was_collecting = gc.isenabled()
    gc.disable()  # Its passes over the growing tree of nodes would slow a long text down.
    try:
        _check_extent(text)
        return _unshared(_read_with_either(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = shortened(", ".join(filter(None, [error.context, error.problem])), 200)
        raise UserError(f"{what} is not valid YAML{line}: {problem}. {fix}") from None
    except RecursionError:
        raise UserError(f"{what} is over {MAX_DEPTH} levels deep. Flatten it.") from None
    except Exception as error:  # a bad !!tag or %directive raises all sorts of built-in errors
        raise UserError(f"{what} cannot be read as YAML: {shortened(str(error), 200)}") from None
    finally:
        if was_collecting:
            gc.enable()


def _check_extent(text: str) -> None:
    """Stop at the first value beyond a limit, without reading on. Syntax is not checked here."""
    for loader in (FAST, SLOW):
        depth, count = 0, -1  # The root is not counted.
        try:
            for event in yaml.parse(_masked(text), loader):
                if isinstance(event, yaml.DocumentEndEvent):
                    break
                count += isinstance(event, yaml.NodeEvent)
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_DEPTH:  # The nodes of a far deeper text would overflow C's stack.
                    raise RecursionError
                _check_count(count)
        except (yaml.YAMLError, UnicodeError) as error:
            if "maximum nesting depth" in str(error):  # libyaml looks ahead, and has its own limit.
                raise RecursionError from None
            if ONLY_LIBYAML_MINDS.search(str(error)):
                continue
        return


def _read_with_either(text: str) -> Any:
    is_long = len(text) > LONG
    try:
        return _read(FAST if is_long else SLOW, text)
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        if not is_long:
            with suppress(yaml.YAMLError):  # The first error says more.
                return _read(FAST, text)
        elif ONLY_LIBYAML_MINDS.search(str(error)):
            return _read(SLOW, text)
        raise


def _read(base: Any, text: str) -> Any:
    class Loader(base):
        yaml_implicit_resolvers = {None: UNQUOTED_TYPES}  # noqa: RUF012

        def construct_scalar(self, node: Any) -> str:
            value = super().construct_scalar(node)
            if is_masked and node.style == '"':
                return re.sub(MASK + "u(....)", lambda match: chr(int(match[1], 16)), value)
            return value.replace(MASK, "\\") if is_masked else value

    masked = _masked(text)
    is_masked, loader = masked != text, Loader(masked)
    if (root := loader.get_single_node()) is None:
        return None
    _check_nodes(root)
    return loader.construct_document(root)


def _masked(text: str) -> str:
    return text if MASK in text else SURROGATE.sub(lambda m: m[0] if m[0][1:] else MASK, text)


def _check_nodes(root: yaml.Node) -> None:
    """Limit the size before values are built: a few aliases can stand for billions, or a cycle."""
    level, count = [root], 0
    for _ in range(MAX_DEPTH):
        inner: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                _check_keys(node)
                inner += chain.from_iterable(node.value)
            elif isinstance(node, yaml.SequenceNode):
                inner += node.value
            _check_count(count + len(inner))
        if not inner:
            return
        level, count = inner, count + len(inner)
    raise RecursionError


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        raise ValueError(f"it holds over {MAX_VALUES:,} values")


def _check_keys(mapping: yaml.MappingNode) -> None:
    """The library would keep the later of two equal keys in silence."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(key.value)


def _unshared(value: Any) -> Any:
    """A copy in which no two keys share a mapping, as they may through an alias."""
    return {key: _unshared(v) for key, v in value.items()} if isinstance(value, dict) else value
