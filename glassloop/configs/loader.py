"""A YAML file or a recipe, plus dotted overrides, in; a checked Config out."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError

from glassloop.configs.schema import Config
from glassloop.errors import UserError, did_you_mean

FORMAT_VERSION = 1
MAX_DEPTH, MAX_VALUES = 50, 100_000
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain values. In YAML 1.1, 1e-6 is text, `off` is false and 010 is 8."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_document(self, node: yaml.Node) -> Any:
        """A few lines of aliases can stand for billions of values, or hold themselves."""
        level, seen = [node], 0
        for _ in range(MAX_DEPTH):
            inner: list[yaml.Node] = []
            for each in level:
                if isinstance(each, yaml.CollectionNode):
                    pairs = isinstance(each, yaml.MappingNode)
                    inner += chain.from_iterable(each.value) if pairs else each.value
                if seen + len(inner) > MAX_VALUES:
                    raise ValueError(f"it holds over {MAX_VALUES:,} values")
            if not inner:
                return super().construct_document(node)
            level, seen = inner, seen + len(inner)
        raise RecursionError

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either version of YAML would read as something else."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
        )


def load_config(source: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a shipped recipe (None: the defaults), then apply `key=value` texts."""
    tree: dict[str, Any] = {}
    if source is not None:
        _read(_find(source, None), tree, [])
    for override in overrides:
        key, equals, value = override.partition("=")
        if not (key and equals):
            raise UserError(
                f"'{override}' is not an override. Write key=value, as in train.lr=1e-6."
            )
        fix = f"""If the value is text, quote it twice: {key}='"..."'."""
        _assign(tree, key.strip().split("."), _parse(value, f"The value of {key}", fix))
    try:
        return Config.model_validate({"model": {}} | tree)
    except ValidationError as error:
        messages = dict(map(_explain, reversed(error.errors())))  # the first one for each key
        raise UserError("\n".join(reversed(messages.values()))) from None


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back as the same config."""
    tree = {"format_version": FORMAT_VERSION} | config.model_dump(mode="json")
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False)


def describe(recipe: str) -> list[str]:
    """A recipe's first two lines: what it does, and its hardware."""
    return [line.removeprefix("# ") for line in RECIPES[recipe].read_text("utf-8").split("\n")[:2]]


def _find(source: str | Path, extender: Path | None) -> Path:
    """A file that another extends is looked for beside that one."""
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
    """Add the file's settings to the tree, after those of any that it extends."""
    seen.append(path)
    if len(seen) > MAX_DEPTH:
        raise UserError(f"{path} extends itself, or over {MAX_DEPTH} files. Remove its `extends`.")
    try:
        data = path.read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = str(from_bytes(data, cp_isolation=["utf_16", "cp1252"]).best() or "\0")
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


def _parse(text: str, what: str, fix: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{what} is not valid YAML{line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # last two: !!tags
        raise UserError(f"{what} cannot be read as YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{what} is over {MAX_DEPTH} levels deep. Flatten it.") from None


def _assign(tree: dict[str, Any], path: list[str], value: Any) -> None:
    """Set one key. A mapping given for a whole section is merged into it."""
    if len(path) > MAX_DEPTH:
        raise UserError(f"The key {'.'.join(path[:3])}... is over {MAX_DEPTH} levels deep.")
    if len(path) == 1 and isinstance(value, dict) and isinstance(tree.get(path[0]), dict):
        value = tree[path[0]] | value
    for part in path[:-1]:
        # A copy: through a YAML alias, two keys can hold the same mapping.
        tree[part] = dict(tree[part]) if isinstance(tree.get(part), dict) else {}
        tree = tree[part]
    tree[path[-1]] = value


def settings() -> dict[str, Any]:
    """Each dotted key with its pydantic field."""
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
        elsewhere = [name for name in known if name.split(".")[1] == key.split(".")[-1]]
        hint = did_you_mean(key, elsewhere, 0) or did_you_mean(key, [*known, *Config.model_fields])
        return key, f"Unknown key {key}.{hint or ' docs/configuration.md lists the keys.'}"
    if error["type"] == "missing" and len(error["loc"]) == 2:
        return key, f"{key} is not set. Add {key}=...{meaning}"
    if not key:
        return key, str(error["ctx"]["error"])
    if error["type"] == "model_type":
        return key, f"{key} is a section, not a value. Set its keys, as in {key}.NAME=VALUE."
    return key, f"Bad value {error['input']!r} for {key}: {error['msg']}.{meaning}"
