"""Reads a YAML file or a recipe, applies dotted overrides, and returns a checked Config."""

import os
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from glassloop.configs.counterparts import explain_foreign
from glassloop.configs.schema import Config
from glassloop.configs.yaml_reader import MAX_DEPTH, parse
from glassloop.decoding import decode
from glassloop.errors import UserError, did_you_mean
from glassloop.text import shortened

FORMAT_VERSION = 1
MAX_EXPLAINED = 40  # the wrong keys that one error explains
MAX_LOOKED_UP = 1000  # With more keys inside those, none is looked up among other trainers' keys.
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}


def load_config(source: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a recipe (None for the defaults), then apply `key=value` overrides."""
    tree: dict[str, Any] = {}
    if source is not None:
        _read(_find(source, None), tree, [])
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")  # Hydra's scripts write +key=value
        if not (key and equals):
            raise UserError(
                f"'{shortened(override, 200)}' is not an override. "
                "Write key=value, as in train.lr=1e-6."
            )
        name = shortened(key, 200)
        fix = f"""If the value is text, quote it twice: {name}='"..."'."""
        _assign(tree, key.strip().split("."), parse(value, f"The value of {name}", fix))
    return checked_config(tree)


def checked_config(tree: dict[str, Any]) -> Config:
    try:
        return Config.model_validate({"model": {}} | tree)
    except ValidationError as error:
        found: dict[Any, Any] = {}
        for each in error.errors(include_url=False):
            found.setdefault(each["loc"][:2], each)  # keeps each key's first error
    shown = list(found.values())[:MAX_EXPLAINED]
    unknown = [each["input"] for each in shown if each["type"] == "extra_forbidden"]
    look_inside = sum(map(_count_keys, unknown)) <= MAX_LOOKED_UP
    lines = "\n".join(_explain(each, look_inside) for each in shown).split("\n")
    if more := len(found) - len(shown):
        lines = [*lines, f"{more:,} more keys are wrong. Check that this is a glassloop config."]
    raise UserError("\n".join(shortened(line, 600) for line in lines))


def _count_keys(value: Any) -> int:
    return len(value) + sum(map(_count_keys, value.values())) if isinstance(value, dict) else 0


class _Dumper(yaml.SafeDumper):
    """It also quotes texts that only some readers take for numbers or booleans, such as 1e3."""


_Dumper.add_implicit_resolver("!other", re.compile(r"[-+.]*\d[\w.+-]*$|[yYnN]$"), None)


def dump_config(config: Config) -> str:
    """YAML that gives the same values to `load_config` and to any YAML 1.1 or 1.2 reader."""
    tree = {"format_version": FORMAT_VERSION} | config.model_dump(mode="json")
    return str(yaml.dump(tree, Dumper=_Dumper, sort_keys=False, width=2**31))


def describe(recipe: str) -> list[str]:
    """A recipe's first two lines, which say what it does and what hardware it needs."""
    return [line.removeprefix("# ") for line in RECIPES[recipe].read_text("utf-8").split("\n")[:2]]


def _find(source: str | Path, extender: Path | None) -> Path:
    """Find a config file or a recipe. A path in `extends` is relative to the extending file."""
    path = Path(extender.parent if extender else "", Path(source).expanduser())
    if os.path.isfile(path):  # pathlib would raise if the name is too long
        return path
    if str(source) not in RECIPES:
        name = shortened(str(source), 300)
        raise UserError(
            f"There is no config file or recipe '{name}'.{did_you_mean(name, RECIPES)} "
            "Name a YAML file, or one that `glassloop recipes` lists."
        )
    return RECIPES[str(source)]


def _read(
    path: Path, tree: dict[str, Any], seen: list[Path], within: tuple[Path, ...] = ()
) -> None:
    """Add the file's settings to the tree, after those of the files that it extends."""
    seen.append(path)
    if len(seen) > MAX_DEPTH or path in within:
        raise UserError(f"{path} extends itself, or over {MAX_DEPTH} files. Remove its `extends`.")
    try:
        text = decode(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    content = parse(text, str(path), "Correct that line.") or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as 'model:' and 'data:'.")
    if content.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer glassloop. Upgrade to read it.")
    bases = content.pop("extends", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        name = reprlib.repr(base) if isinstance(base, list | dict) else f"{base!s:.255}"
        _read(_find(name, path), tree, seen, (*within, path))
    for key, value in content.items():
        if value is not None or key not in Config.model_fields:  # a section may be left empty
            _assign(tree, str(key).split("."), value)


def _assign(tree: dict[str, Any], path: list[str], value: Any) -> None:
    """Set one key. A mapping given for a whole section is merged into it."""
    if len(path) > MAX_DEPTH:
        raise UserError(f"The key {'.'.join(path[:3]):.200}... is over {MAX_DEPTH} levels deep.")
    in_section = path == ["train"] and isinstance(value, dict) and "steps" in value
    if (in_section or path == ["train", "steps"]) and isinstance(tree.get("train"), dict):
        tree["train"] = tree["train"] | {"epochs": None}  # The later of the two sets the length.
    if len(path) == 1 and isinstance(value, dict) and isinstance(tree.get(path[0]), dict):
        value = tree[path[0]] | value
    for part in path[:-1]:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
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


def _explain(error: Any, look_inside: bool) -> str:
    """A pydantic error in the user's terms."""
    key, known = shortened(".".join(map(str, error["loc"][:2])), 100), settings()
    meaning = f" ({known[key].description})" if key in known else ""
    if error["type"] == "extra_forbidden":
        if lines := explain_foreign(
            key, _short_keys(error["input"]) if look_inside else None, known
        ):
            return "\n".join(lines)
        elsewhere = [name for name in known if name.split(".")[1] == key.split(".")[-1]]
        hint = did_you_mean(key, elsewhere, 0) or did_you_mean(key, [*known, *Config.model_fields])
        return f"Unknown key {key}.{hint or ' docs/configuration.md lists the keys.'}"
    if error["type"] == "missing" and len(error["loc"]) == 2:
        return f"{key} is not set. Add {key}=...{meaning}"
    if not key:
        return str(error["ctx"]["error"])
    if error["type"] == "model_type":
        example = "model.name=NAME" if key == "model" else f"{key}.NAME=VALUE"  # TRL has model=NAME
        return f"{key} is a section, not a value. Set its keys, as in {example}."
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring, brief.maxother = 3, 200, 200
    value = shortened(brief.repr(error["input"]), 200)
    return f"Bad value {value} for {key}: {error['msg']}.{meaning}"


def _short_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return None
    return {shortened(str(key), 100): _short_keys(inner) for key, inner in value.items()}
