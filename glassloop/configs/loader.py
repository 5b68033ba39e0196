"""Reads a YAML file or a recipe, applies dotted overrides, and returns a checked Config."""

import re
from collections.abc import Iterable
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.resolver import VersionedResolver, implicit_resolvers

from glassloop.configs.counterparts import explain_foreign
from glassloop.configs.schema import Config
from glassloop.decoding import decode
from glassloop.errors import UserError, did_you_mean

FORMAT_VERSION = 1
MAX_DEPTH, MAX_VALUES = 50, 100_000
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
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


def load_config(source: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a recipe (None for the defaults), then apply `key=value` overrides."""
    tree: dict[str, Any] = {}
    if source is not None:
        _read(_find(source, None), tree, [])
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")  # Hydra's scripts write +key=value
        if not (key and equals):
            raise UserError(
                f"'{override}' is not an override. Write key=value, as in train.lr=1e-6."
            )
        fix = f"""If the value is text, quote it twice: {key}='"..."'."""
        _assign(tree, key.strip().split("."), _parse(value, f"The value of {key}", fix))
    return checked_config(tree)


def checked_config(tree: dict[str, Any]) -> Config:
    try:
        return Config.model_validate({"model": {}} | tree)
    except ValidationError as error:
        messages = dict(map(_explain, reversed(error.errors())))  # keeps each key's first error
        raise UserError("\n".join(reversed(messages.values()))) from None


def dump_config(config: Config) -> str:
    """YAML that gives the same values to `load_config` and to any YAML 1.1 or 1.2 reader."""
    # The writer quotes every text that matches one of these patterns.
    yaml = _yaml([*UNQUOTED_TYPES, *((tag, pattern) for _, tag, pattern, _ in implicit_resolvers)])
    yaml.version = 1, 1  # writes 1.0e-06, because YAML 1.1 reads 1e-06 as text
    yaml.default_flow_style = yaml.allow_unicode = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 2**31  # the writer can add a space to a text where it folds a line
    yaml.dump(
        {"format_version": FORMAT_VERSION} | config.model_dump(mode="json"), out := StringIO()
    )
    return out.getvalue().removeprefix("%YAML 1.1\n---\n")


def describe(recipe: str) -> list[str]:
    """A recipe's first two lines, which say what it does and what hardware it needs."""
    return [line.removeprefix("# ") for line in RECIPES[recipe].read_text("utf-8").split("\n")[:2]]


def _find(source: str | Path, extender: Path | None) -> Path:
    """Find a config file or a recipe. A path in `extends` is relative to the extending file."""
    path = Path(extender.parent if extender else "", Path(source).expanduser())
    if path.is_file():
        return path
    if str(source) not in RECIPES:
        raise UserError(
            f"There is no config file or recipe '{source}'.{did_you_mean(str(source), RECIPES)} "
            "Name a YAML file, or one that `glassloop recipes` lists."
        )
    return RECIPES[str(source)]


def _read(path: Path, tree: dict[str, Any], seen: list[Path]) -> None:
    """Add the file's settings to the tree, after those of the files that it extends."""
    seen.append(path)
    if len(seen) > MAX_DEPTH:
        raise UserError(f"{path} extends itself, or over {MAX_DEPTH} files. Remove its `extends`.")
    try:
        text = decode(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    content = _parse(text, str(path), "Correct that line.") or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as 'model:' and 'data:'.")
    if content.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer glassloop. Upgrade to read it.")
    bases = content.pop("extends", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        _read(_find(f"{base!s:.255}", path), tree, seen)
    for key, value in content.items():
        if value is not None or key not in Config.model_fields:  # a section may be left empty
            _assign(tree, str(key).split("."), value)


def _yaml(unquoted_types: list[Any]) -> YAML:
    class Resolver(VersionedResolver):
        versioned_resolver: Any = {None: unquoted_types}  # noqa: RUF012

    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = Resolver
    return yaml


def _parse(text: str, what: str, fix: str) -> Any:
    yaml = _yaml(UNQUOTED_TYPES)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _check_nodes(root)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{what} is not valid YAML{line}: {error.problem}. {fix}") from None
    except RecursionError:
        raise UserError(f"{what} is over {MAX_DEPTH} levels deep. Flatten it.") from None
    except Exception as error:  # a bad !!tag or %directive raises all sorts of built-in errors
        raise UserError(f"{what} cannot be read as YAML: {error}") from None


def _check_nodes(root: Node) -> None:
    """Limit the size before values are built: a few aliases can stand for billions, or a cycle."""
    level, count = [root], 0
    for _ in range(MAX_DEPTH):
        inner: list[Node] = []
        for node in level:
            if isinstance(node, MappingNode):
                _check_keys(node)
                inner += chain.from_iterable(node.value)
            elif not isinstance(node, ScalarNode):
                inner += node.value
            if count + len(inner) > MAX_VALUES:
                raise ValueError(f"it holds over {MAX_VALUES:,} values")
        if not inner:
            return
        level, count = inner, count + len(inner)
    raise RecursionError


def _check_keys(mapping: MappingNode) -> None:
    """The library's own check skips a mapping with `<<`, and prints values that may be secret."""
    first: dict[str, Node] = {}
    for key, value in mapping.value:
        if mapping.flow_style and isinstance(key, ScalarNode) and not (key.style or value.value):
            key.value = key.value.removesuffix(":")  # The library reads {a:} as the key "a:".
        if isinstance(key, ScalarNode) and first.setdefault(key.value, key) is not key:
            raise MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)


def _assign(tree: dict[str, Any], path: list[str], value: Any) -> None:
    """Set one key. A mapping given for a whole section is merged into it."""
    if len(path) > MAX_DEPTH:
        raise UserError(f"The key {'.'.join(path[:3])}... is over {MAX_DEPTH} levels deep.")
    in_section = path == ["train"] and isinstance(value, dict) and "steps" in value
    if (in_section or path == ["train", "steps"]) and isinstance(tree.get("train"), dict):
        tree["train"] = tree["train"] | {"epochs": None}  # The later of the two sets the length.
    if len(path) == 1 and isinstance(value, dict) and isinstance(tree.get(path[0]), dict):
        value = tree[path[0]] | value
    for part in path[:-1]:
        # Copy the mapping, since a YAML alias lets two keys share it.
        tree[part] = dict(tree[part]) if isinstance(tree.get(part), dict) else {}
        tree = tree[part]
    tree[path[-1]] = value


def settings() -> dict[str, Any]:
    """Map each dotted key of the config to its pydantic field."""
    return {
        f"{section}.{name}": field
        for section, holder in Config.model_fields.items()
        if isinstance(holder.annotation, type) and issubclass(holder.annotation, BaseModel)
        for name, field in holder.annotation.model_fields.items()
    }


def _explain(error: Any) -> tuple[str, str]:
    """The key that a pydantic error is about, and the error in the user's terms."""
    key, known = ".".join(map(str, error["loc"][:2])), settings()
    meaning = f" ({known[key].description})" if key in known else ""
    if error["type"] == "extra_forbidden":
        if lines := explain_foreign(key, error["input"], known):
            return key, "\n".join(lines)
        elsewhere = [name for name in known if name.split(".")[1] == key.split(".")[-1]]
        hint = did_you_mean(key, elsewhere, 0) or did_you_mean(key, [*known, *Config.model_fields])
        return key, f"Unknown key {key}.{hint or ' docs/configuration.md lists the keys.'}"
    if error["type"] == "missing" and len(error["loc"]) == 2:
        return key, f"{key} is not set. Add {key}=...{meaning}"
    if not key:
        return key, str(error["ctx"]["error"])
    if error["type"] == "model_type":
        example = "model.name=NAME" if key == "model" else f"{key}.NAME=VALUE"  # TRL has model=NAME
        return key, f"{key} is a section, not a value. Set its keys, as in {example}."
    return key, f"Bad value {error['input']!r} for {key}: {error['msg']}.{meaning}"
