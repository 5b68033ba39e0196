"""Finds the tool calls in a turn, in the syntax of the model's chat template or in a common one."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from glassloop.rollout.thinking import TurnText, outside_thinking

_DECODER = json.JSONDecoder(strict=False)  # models put real line breaks in a string of code
_SEPARATOR = re.compile(r"[\s;,]*")
_NAME = re.compile(r"""([^\W\d][\w.-]*)(?= *[\n<>\[{"']|$)(?:\[CALL_ID\](\w+))?""")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_JSON_WORDS = {"true": True, "false": False, "null": None}


class ToolCall(NamedTuple):
    name: str  # empty if the call is malformed
    arguments: dict[str, Any] | None  # None if the arguments are malformed
    id: Any = None  # Some models name each call, and expect that name in the reply.


class Syntax(NamedTuple):
    """After its opener, a call is JSON, Python, or a name with arguments in JSON or in tags."""

    opener: str
    key_start: str = ""  # the text before an argument's key, where arguments are in tags
    tags_to_value: int = 1  # the number of `>` between that key and its value
    value_end: str = ""
    quote: str = ""  # the mark around a string, in JSON that has bare keys and other quotes


MALFORMED = ToolCall("", None)
CALL_ID = re.compile("[A-Za-z0-9]{9}")  # Templates that show a call's id refuse any other form.
_PYTHON_TAG = Syntax("<|python_tag|>")
COMMON = (
    Syntax("<tool_call>", "<arg_key>", 2, "</arg_value>"),
    Syntax("<function=", "<parameter=", 1, "</parameter>"),
    Syntax("[TOOL_CALLS]"),
    Syntax("to=functions."),
    Syntax("<|tool_call_start|>"),
    _PYTHON_TAG,
)


def parse_calls(text: str) -> list[ToolCall]:
    """Every call that the text attempts, malformed ones too. It takes linear time."""
    own = getattr(text, "marks", TurnText.marks).calls
    text = outside_thinking(text)
    if calls := _after_openers(text, [own, *COMMON] if own else COMMON):
        return calls
    # Llama 3 writes a call as bare JSON. Only its keys tell it from an answer in JSON.
    if re.match(r'\s*(\[\s*)?\{\s*"(name|type|parameters|arguments)"', text) and (
        '"name"' in text and ('"parameters"' in text or '"arguments"' in text)
    ):
        return _from_json(text) or [MALFORMED]
    return []


def before_calls(text: str, own: Syntax | None) -> str:
    """What a turn says before its first call. Bare JSON has nothing before it."""
    openers = [syntax.opener for syntax in (own, *COMMON) if syntax and syntax.opener in text]
    said = text[: min(map(text.index, openers), default=0)]
    return re.split("<[|｜]", said)[0].strip()  # Other marks may lead up to the opener.


def decoded_arguments(arguments: Any) -> Any:
    """A call's arguments as a message holds them, decoded if they are JSON text."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def typed_arguments(call: ToolCall, parameters: Any) -> dict[str, Any]:
    """In tags every value is text, so decode the JSON of each that should be something else."""
    arguments = dict(call.arguments or {})
    for key, value in arguments.items():
        # A schema of another shape leaves the value as it is.
        with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            if not _allows_text(parameters["properties"][key], parameters):
                arguments[key] = json.loads(value)
    return arguments


def _allows_text(schema: Any, root: Any) -> bool:
    if "$ref" in schema:
        return _allows_text(reduce(getitem, schema["$ref"].split("/")[1:], root), root)
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return any(_allows_text(option, root) for option in options)
    if "type" not in schema and "enum" in schema:
        return any(isinstance(value, str) for value in schema["enum"])
    return "string" in (kind := schema.get("type", "any")) or kind == "any"


def _after_openers(text: str, syntaxes: Sequence[Syntax]) -> list[ToolCall]:
    """The first opener in the text decides the syntax, since an argument may quote another."""
    if not (present := [syntax for syntax in syntaxes if syntax.opener in text]):
        return []
    syntax, calls = min(present, key=lambda syntax: text.index(syntax.opener)), []
    for body in map(str.strip, text.split(syntax.opener)[1:]):
        wrapped = body.startswith("<")  # as in <tool_call><function=...
        calls += (_after_openers(body, present) if wrapped else _calls(body, syntax)) or [MALFORMED]
    return calls


def _calls(body: str, syntax: Syntax) -> list[ToolCall]:
    if syntax is _PYTHON_TAG and body and not body.startswith(("{", "[")):
        return [ToolCall("python", {"code": body.partition("<|eom_id|>")[0]})]  # Llama 3's own tool
    if re.match(r"\[?\s*[\w.]+\(", body):
        return _from_python(body)
    if body.startswith(("{", "[")):
        return _from_json(body)
    if not (name := _NAME.match(body)):
        return []
    rest = body[name.end() :]
    if syntax.key_start and syntax.key_start in rest:
        return [_call(name[1], dict(_tagged(rest, syntax)), name[2])]
    arguments = rest[rest.index("{") :] if "{" in rest else "{}"
    return [_call(name[1], _requoted(arguments, syntax.quote), name[2])]


def _from_json(text: str) -> list[ToolCall]:
    calls = []
    for value in _values(text):
        for outer in value if isinstance(value, list) else [value]:
            outer = outer if isinstance(outer, dict) else {}
            fields = outer["function"] if isinstance(outer.get("function"), dict) else outer
            arguments: Any = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), {})
            calls.append(_call(fields.get("name"), arguments, outer.get("id")))
    return calls


def _from_python(text: str) -> list[ToolCall]:
    """Calls such as `f(a=1)`, in a list or one to a line. Their arguments must be literals."""
    end = re.search(r"\)\s*+\]?(?=\s*+(</|<\||\Z))", text)
    with suppress(SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        tree: Any = _JsonWords().visit(ast.parse(text[: end.end() if end else 0]))
        nodes = [node for line in tree.body for node in getattr(line.value, "elts", [line.value])]
        return [
            ToolCall(ast.unparse(node.func), None)
            if node.args
            else _call(
                ast.unparse(node.func), {k.arg: ast.literal_eval(k.value) for k in node.keywords}
            )
            for node in nodes
        ]
    return []


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _tagged(text: str, syntax: Syntax) -> Iterator[tuple[str, str]]:
    for part in text.split(syntax.key_start)[1:]:
        value = part.split(">", syntax.tags_to_value)[-1].partition(syntax.value_end)[0]
        yield re.split(r"""[<>"']""", part, maxsplit=1)[0].strip(), value.strip("\n")


def _requoted(text: str, quote: str) -> str:
    """Turn an object with bare keys and its own quotation mark into JSON."""
    if not quote:
        return text
    return "".join(
        json.dumps(part) if number % 2 else re.sub(r"([{,])\s*+([\w.-]++):", r'\1"\2":', part)
        for number, part in enumerate(text.split(quote))
    )


def _call(name: Any, arguments: Any, call_id: Any = None) -> ToolCall:
    if isinstance(arguments, str):
        arguments = next(_values(arguments), None)
    if not isinstance(name, str):
        return MALFORMED
    return ToolCall(name.strip(), arguments if isinstance(arguments, dict) else None, call_id)


def _values(text: str) -> Iterator[Any]:
    """The JSON values that open the text, one after another."""
    position = 0
    with suppress(ValueError, RecursionError):
        while (gap := _SEPARATOR.match(text, position)) and text.startswith(("{", "["), gap.end()):
            value, position = _DECODER.raw_decode(text, gap.end())
            yield value
