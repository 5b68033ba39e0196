"""Finds the program in a response, among its drafts, usage examples and sample output."""

import ast
import re
from collections.abc import Iterator

from glassloop.rollout.rewards.code_tests import Tests, parsed
from glassloop.rollout.thinking import without_thinking

_DEFINITION = re.compile(r"^[ \t]*(?:(?:async )?def|class) (\w+)|^(\w+) *= *lambda\b", re.M)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\b(?:open|read)\(0")


def find_program(response: str, tests: Tests) -> str | None:
    """The last Python block that defines what the tests call or reads input, or else the last."""
    text = without_thinking(response)
    called = set(re.findall(r"\w+", tests.function or ""))
    if tests.kind == "asserts":
        called |= set(re.findall(r"\b(\w+)\(", "\n".join(tests.cases)))

    def rank(block: tuple[str, str]) -> tuple[bool, bool]:
        language, code = block
        if tests.kind == "stdin":
            return bool(_READS_INPUT.search(code)), bool(language)
        return any((a or b) in called for a, b in _DEFINITION.findall(code)), bool(language)

    def whole(code: str) -> str:
        """If the code is only a function's body, put the prompt's signature above it."""
        indented = code.removesuffix(code.lstrip()).endswith((" ", "\t"))
        is_body = indented and f"def {tests.function}(" not in code
        return f"{tests.stub}\n{code}" if tests.stub and is_body else code

    blocks = [
        (language, code)
        for language, code in _blocks(text)
        if code.strip() and re.fullmatch(r"(py(thon)?[\d.]*)?", language)
    ]
    if blocks:
        return whole(max(reversed(blocks), key=rank)[1])
    bare = whole(text.rpartition("<answer>")[2].partition("</answer>")[0]).strip()
    # With no block, the whole response may be code. A word or a number parses too, but is not.
    nodes = ast.walk(tree) if (tree := parsed(bare)) else ()
    kinds = (ast.Call, ast.FunctionDef, ast.ClassDef, ast.Lambda)
    return bare if any(isinstance(node, kinds) for node in nodes) else None


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and code. A stop text may have cut the last fence off."""
    language, margin = None, ""
    lines: list[str] = []
    for line in text.split("\n"):
        before, fence, after = line.rpartition("```")
        if language is None:
            if fence and "```" not in before and re.fullmatch(r"[\w+#.-]*", after.strip()):
                language, lines = after.strip().lower(), []
                margin = line[: len(line) - len(line.lstrip())]  # a block in a list is indented
        elif fence and (not before.strip(" \t`") or after.strip() in ("", "</answer>")):
            yield language, "\n".join([*lines, before.rstrip("`").removeprefix(margin)])
            language = None
        else:
            lines.append(line.removeprefix(margin))
    if language is not None:
        yield language, "\n".join(lines)
