import json
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sandboxes import isolated

from glassloop.rollout.envs.calculator import calculator
from glassloop.rollout.envs.loading import python
from glassloop.rollout.envs.tools import MAX_CALLS, MAX_REPLY, ToolEnv, ToolError

ARGUMENTS = '{"expression": "6*7"}'
CALL = f'{{"name": "calculator", "arguments": {ARGUMENTS}}}'
LLAMA = CALL.replace("arguments", "parameters")
TAGGED = "<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n</function>"


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>", 1),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", 2),
        (hermes("calculator", ARGUMENTS), 1),
        (hermes("calculator", {"expression": 42}), 1),
        (f"<tool_call>\n{TAGGED}\n</tool_call>", 1),
        (TAGGED * 2, 2),
        (f"<function=calculator>{ARGUMENTS}</function>", 1),
        (LLAMA, 1),
        (f'{{"type": "function", "function": {LLAMA}}}', 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}<|eom_id|>", 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", 2),
        (f"[TOOL_CALLS]calculator[ARGS]{ARGUMENTS}" * 2, 2),
        (f"[TOOL_CALLS]calculator[CALL_ID]a1[ARGS]{ARGUMENTS}", 1),
        ("<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>6*7</arg_value>" * 2, 2),
        (f"<|channel|>commentary to=functions.calculator<|message|>{ARGUMENTS}", 1),
        (
            f" to=functions.calculator<|channel|>commentary json<|message|>{ARGUMENTS}",
            1,
        ),
        ("<|tool_call_start|>[calculator(expression='6*(7)')]<|tool_call_end|>Wait (a bit).", 1),
        (f"<think><tool_call>{CALL}</tool_call></think>{LLAMA}", 1),
    ],
)
def test_each_format_is_answered(text, count):
    replies = [{"role": "tool", "name": "calculator", "content": "42"}] * count
    assert ToolEnv(calculator).step(text) == (
        replies,
        False,
        {"tool_errors": 0, "tool_timeouts": 0},
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is 42.",
        '{"name": "Ada", "age": 36}',
        f"<think><tool_call>{CALL}</tool_call>",
        f"<tool_call>{CALL}</tool_call></think>42",
        f"[THINK][TOOL_CALLS][{CALL}][/THINK]42",
    ],
)
def test_a_turn_without_a_call_ends_the_episode(text):
    assert ToolEnv(calculator).step(text) == ([], True, {})


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("<tool_call>6*7</tool_call>", "malformed"),
        (f"<tool_call>{CALL[:-1]}</tool_call>", "malformed"),
        (LLAMA[:-3], "malformed"),
        ("[TOOL_CALLS]" + "[" * 100_000, "malformed"),
        (hermes("calculator", ["6*7"]), "malformed"),
        (hermes("search", {}), "no tool called search"),
        (hermes("calculator", {"sum": "6*7"}), 'arguments {"expression"'),
        (hermes("calculator", {"expression": "1/0"}), "Division by zero"),
    ],
    ids=range(8),
)
def test_a_mistake_goes_to_the_model(text, reply):
    [message], done, info = ToolEnv(calculator).step(text)
    assert reply in message["content"]
    assert (done, info) == (False, {"tool_errors": 1, "tool_timeouts": 0})


@pytest.mark.parametrize(
    "text",
    [
        f"[TOOL_CALLS]calculator[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
        f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1b2c3d4e"}}]',
    ],
)
def test_a_reply_has_the_id_that_the_model_gave_its_call(text):
    assert ToolEnv(calculator).step(text)[0][0]["tool_call_id"] == "a1b2c3d4e"


def test_values_in_tags_get_the_types_that_the_tool_declares():
    def pick(items: list[int], label: str, strict: bool) -> str:
        """Picks.

        Args:
            items: Some.
            label: One.
            strict: Whether.
        """
        return repr((items, label, strict))

    values = {"items": "[1, 2]", "label": "[3]", "strict": "true"}
    text = "<function=pick>" + "".join(f"<parameter={k}>{v}</parameter>" for k, v in values.items())
    assert ToolEnv(pick).step(text)[0][0]["content"] == "([1, 2], '[3]', True)"


def test_calls_in_a_turn_are_bounded():
    messages, _, info = ToolEnv(calculator).step(f"<tool_call>{CALL}</tool_call>" * 10_000)
    assert [message["content"] for message in messages[:-1]] == ["42"] * MAX_CALLS
    assert "Only the first" in messages[-1]["content"] and info["tool_errors"] == 1


PIECES = ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=", "<parameter=", "[ARGS]"]
PIECES += ["to=functions.", "<|tool_call_start|>", "<arg_key>", "f(a=", ")", "calculator"]
PIECES += [CALL, '{"name": "\\ud800"}', "null", *'{}[]">,']


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_gets_replies_that_a_tokenizer_takes(text):
    messages, done, info = ToolEnv(calculator).step(text)
    assert done == (not messages)
    assert info.get("tool_errors", 0) == sum(m["content"] != "42" for m in messages)
    assert all(0 < len((m["name"] + m["content"]).encode()) < 4 * MAX_REPLY for m in messages)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("0.1 + 0.2 - 0.3", "0"),
        ("1/3", "0.333333333333333 (exactly 1/3)"),
        (" 2 * 3^2 − 8 ÷ 4", "16"),
        ("2**200", str(2**200)),
        ("-7 // 2 + 7 % 4", "-1"),
        ("sqrt(0.01) + round(2.675, 2)", "2.78"),
        ("sqrt(2)", "1.4142135623731"),
        ("factorial(20) / gcd(12, 18)", "405483668029440000"),
        ("round(1.0001 ** 10000, 4)", "2.7181"),
    ],
)
def test_arithmetic(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        *["9**9**9", "1e999999999", "factorial(10**9)", "round(1, 10**9)", "10**800 * 10**800"],
        *["(" * 400 + "1" + ")" * 400, "1+" * 1000 + "1", "(-8) ** 0.5", "sqrt()", "", "1 +"],
        *["1,000", "'a' * 3", "True", "2j", "x", "abs.__name__", "len([])", "1 << 3", "\0"],
    ],
    ids=lambda expression: ascii(expression[:20]),
)
def test_what_is_not_small_arithmetic_is_refused(expression):
    with pytest.raises(ToolError):
        calculator(expression)


NUMBERS = st.decimals(-99, 99, places=2).map(lambda n: (f"({n})", Fraction(n)))


def combined(parts):
    (left, a), sign, (right, b) = parts
    return f"({left}{sign}{right})", {"+": a + b, "-": a - b, "*": a * b}[sign]


@given(
    st.recursive(
        NUMBERS, lambda n: st.tuples(n, st.sampled_from("+-*"), n).map(combined), max_leaves=6
    )
)
def test_decimals_are_exact(case):
    assert Fraction(calculator(case[0])) == case[1]


def test_the_schema_names_what_a_call_needs():
    env = python(isolated())
    function = env.tools[0]["function"]
    arguments = dict.fromkeys(function["parameters"]["required"], "print(sum(range(10)))")
    assert env.reset() is None
    assert env.step(hermes(function["name"], arguments))[0][0]["content"] == "45"


@pytest.mark.parametrize(
    ("code", "reply", "errors"),
    [
        ("x = 6\nx * 7", "42", 0),
        ("x = 6", "no output", 0),
        ("print('x' * 5000, 'end')", "x end", 0),
        ("print('x' * 5000)\n[][0]", "line 2: [][0]\nIndexError", 1),
    ],
)
def test_python_replies_with_the_output(code, reply, errors):
    for text in (hermes("python", {"code": code}), f"<|python_tag|>{code}<|eom_id|>"):
        [message], _, info = python(isolated()).step(text)
        assert reply in message["content"] and len(message["content"]) <= MAX_REPLY
        assert info == {"tool_errors": errors, "tool_timeouts": 0}


def test_a_slow_program_is_counted_as_a_timeout():
    env = python(isolated(timeout_s=0.2))
    [message], done, info = env.step(hermes("python", {"code": "import time; time.sleep(30)"}))
    assert message["content"] == "Error: The program ran for more than 0.2 s."
    assert (done, info) == (False, {"tool_errors": 0, "tool_timeouts": 1})


class Notes:
    async def add(self, json: "list[int]", copy: str = "x", model_config: Decimal = 0):
        """Its parameters have names that pydantic keeps for itself.

        Args:
            json: Numbers.
            copy: A text.
            model_config: A decimal.
        """
        return f"{json!r} {copy!r} {model_config!r}"


@pytest.mark.parametrize(
    ("arguments", "reply"),
    [
        ({"json": ["1", 2]}, "[1, 2] 'x' 0"),
        ({"json": [], "copy": 5, "model_config": "1.5"}, "[] '5' Decimal('1.5')"),
        ({}, "Error: Wrong arguments."),
        ({"json": ["one"]}, "Error: Wrong arguments."),
        ({"json": [], "self": 1}, "Error: Wrong arguments."),
    ],
)
def test_arguments_are_checked_and_converted(arguments, reply):
    [message], _, _ = ToolEnv(Notes().add).step(hermes("add", arguments))
    assert message["content"].startswith(reply)
