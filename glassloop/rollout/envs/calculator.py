"""The `calculator` tool. It evaluates an expression's syntax tree in exact fractions."""

import ast
import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any

from glassloop.rollout.envs.tools import ToolError

Number = Fraction | float  # a value becomes a float at the first step that cannot be exact
MAX_LENGTH = 1000
MAX_BITS = 3000  # about 900 digits, which fit in a reply
SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "π": "pi", "\n": " "})


def calculator(expression: str) -> str:
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"The expression is longer than {MAX_LENGTH} characters.")
    source = expression.translate(SPELLINGS).strip()
    try:
        return _formatted(_value(ast.parse(source, mode="eval").body, source))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except ArithmeticError:
        raise ToolError("A number is too large.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply.") from None
    except (SyntaxError, TypeError, ValueError) as error:
        raise ToolError(f"Cannot evaluate that: {error.args[0]}.") from None


def _value(node: ast.expr, source: str) -> Number:
    value: Any
    match node:
        case ast.Constant(value=value) if type(value) is int:
            pass
        case ast.Constant(value=float()):  # read its digits again, since the parser has rounded it
            value = Decimal(ast.get_source_segment(source, node) or "")
            if abs(value.adjusted()) > MAX_BITS:
                raise OverflowError
        case ast.Name(id="pi" | "e" as name):
            value = getattr(math, name)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_value(operand, source))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_value(left, source), _value(right, source))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in FUNCTIONS:
            value = FUNCTIONS[name](*(_value(argument, source) for argument in args))
        case _:
            text = ast.get_source_segment(source, node)
            raise ToolError(f"Not arithmetic: {text}. Use plain numbers, with no commas or units.")
    value = value if isinstance(value, float) else Fraction(value)
    if not math.isfinite(value) if isinstance(value, float) else _bits(value) > MAX_BITS:
        raise OverflowError
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _power(base: Number, exponent: Number) -> Number:
    exact = isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent % 1 == 0
    if exact and (_bits(Fraction(base)) - 1) * abs(int(exponent)) <= MAX_BITS:
        power = Fraction(base) ** int(exponent)
        if _bits(power) <= MAX_BITS:
            return power
    return math.pow(base, exponent)  # a huge power overflows here at once, instead of hanging


def _sqrt(value: Number) -> Number:
    if isinstance(value, Fraction) and value >= 0:
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return math.sqrt(value)


def _integer(value: Number, limit: float = math.inf) -> int:
    if value % 1:
        raise ValueError("a whole number is needed")
    if abs(int(value)) > limit:
        raise OverflowError
    return int(value)


def _formatted(value: Number) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if value.denominator == 1:
        return str(value)
    context = Context(prec=30)
    decimal = context.divide(value.numerator, value.denominator)
    if not context.flags[Inexact]:
        return f"{decimal:f}"
    return f"{decimal:.15g}" + (f" (exactly {value})" if _bits(value) <= 64 else "")


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": _sqrt, "abs": abs, "min": min, "max": max,
    "round": lambda value, places=0: round(value, _integer(places, MAX_BITS)),
    "factorial": lambda n: math.factorial(_integer(n, MAX_BITS)),
    "gcd": lambda *numbers: math.gcd(*map(_integer, numbers)),
    **{name: getattr(math, name) for name in ("floor", "ceil", "exp", "log", "sin", "cos", "tan")},
}  # fmt: skip
# The model reads this description of the tool.
calculator.__doc__ = (
    f"Evaluate arithmetic: + - * / // % **, brackets, pi, e, {', '.join(FUNCTIONS)}.\n\n"
    "Args:\n    expression: For example (2 + 3) * 4.5"
)
