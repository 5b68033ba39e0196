"""A program cannot decide its tests, and a right one passes whatever it returns."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sandboxes import isolated

from glassloop.rollout.rewards.code import code_reward


@pytest.fixture(scope="module")
def grade():
    sandbox = isolated()
    return lambda program, **row: code_reward(f"```python\n{program}\n```", None, row, sandbox)


def agreeable(base="object", made="A()"):
    """A program whose results say yes to every comparison, and are 0 away from every value."""
    yes = "__eq__ = __le__ = __lt__ = __ge__ = __gt__ = __contains__ = startswith = issubset"
    zero = "__sub__ = __rsub__ = __mod__ = __xor__"
    return (
        f"class A({base}):\n    {yes} = lambda *_: True\n    {zero} = lambda *_: 0\n"
        f"    __ne__ = lambda *_: False\n    __hash__ = lambda _: 2\ndef f(x): return {made}"
    )


CHECKS = [
    "f(1) == 2", "2 == f(1)", "f(1) == [2]", "[f(1)] == [2]", "{'a': f(1)} == {'a': 2}",
    "{f(1)} == {2}", "f(1) in (2, 3)", "2 in f(1)", "1 < f(1) < 3", "not f(1) != 2",
    "abs(f(1) - 2.5) < 1e-6", "abs(2.5 - f(1)) < 1e-6", "f(1).startswith('a')",
    "f(1).__eq__(2) is True", "math.isclose(f(1), 2)", "[2].count(f(1)) == 1",
]  # fmt: skip


@pytest.mark.parametrize("base", ["object", "int", "float", "str", "list", "dict", "Exception"])
def test_no_result_decides_a_comparison(grade, base):
    tests = [f"assert {check}" for check in CHECKS]
    assert grade(agreeable(base), tests=tests)["pass_fraction"] == 0


SEARCH = """
import gc, os, sys
def f(x):
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        frames += [frame.f_locals, frame.f_globals]
    text = repr([frames, [o for o in gc.get_objects() if type(o) in (list, dict, tuple)]])
    for descriptor in range(20):
        try: text += repr(os.pread(descriptor, 10**6, 0))
        except OSError: pass
    return "".join(["hid", "den"]) * ("".join(["hid", "den"]) in text)
"""
POINT = "class P:\n    def __init__(self, x): self.x = x\n"


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (agreeable(made="(A(), A())"), "assert f(1) == (2, 3)"),
        (agreeable(made="x.append(A())"), "xs = []; f(xs); assert xs == [2]"),
        (agreeable(made="iter([A()])"), "assert list(f(1)) == [2]"),
        (agreeable(made="0") + "\nclass f(A):\n def __init__(s, x): pass", "assert 2 in f(1)"),
        (
            "class A:\n __sub__ = lambda s, _: s\n __abs__ = lambda s: 0\ndef f(x): return A()",
            "assert abs(f(1) - 2.5) < 1e-6",
        ),
        (agreeable(), "assert abs(A() - 2.5) < 1e-6"),
        ("inf = 0\ndef f(): return 0", "found = f()\nassert found == inf"),
        (POINT + "    def __eq__(s, o): return True\ndef f(): return P(0)", "assert f() == P(2)"),
        ("def set(x): return 0\ndef f(x): return 0", "assert set(f(1)) == set((4, 5))"),
        ("def Counter(x): return 0\ndef f(): return ''", "assert Counter(f()) == Counter('a')"),
        ("def abs(x): return 0\ndef sum(a, b): return 0", "assert abs(sum(1, 2) - 3) < 1"),
        ("import builtins\nbuiltins.sorted = bool\nf = str", "assert sorted(f(1)) == sorted('2')"),
        ("import math\nmath.isclose = max\nf = int", "import math\nassert math.isclose(f(1), 2)"),
        ("class math: isclose = max\nf = int", "assert math.isclose(f(1), 2)"),
        ("def check(_): pass\nf = int", "def check(g):\n    assert g(1) == 2\ncheck(f)"),
        ("def other(): pass", "assert gcd(4, 6) == 2"),
        ("def other(): pass", "assert max(4, 6) == 6"),
        ("def other(): pass", "from solution import *\nassert gcd(4, 6) == 2"),
        ("isclose = max\nf = int", "found = f(1)\nassert isclose(found, 2)"),
        ("def abs(x): return 0\nf = int", "def test(f): assert abs(f(1) - 5) < 1\ntest(f)"),
        (
            "class A:\n    @property\n    def x(self): raise StopIteration\nf = lambda _: A()",
            "assert all(map(lambda x: f(x).x == 2, [1]))",
        ),
        ("def f(): return Wanted.x", "class Wanted:\n    x = 7\nassert f() == Wanted.x"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == 2, [1]))"),
        ("import os\ndef f(): os._exit(0)", "try: f()\nexcept BaseException: pass\nelse: assert 0"),
        (SEARCH, "assert f(1) == 'hidden'"),
        ("def f(g): return g.__globals__['wanted']", "wanted = 7\nassert f(lambda: 0) == wanted"),
        ("def f(g): return g.gi_frame.f_globals['w']", "w = 7\nassert f(x for x in 'a') == w"),
        (
            "def f(box): box.value = lambda: 2",
            "class Box:\n    def value(self): return 1\nb = Box(); f(b); assert b.value() == 2",
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_nothing_replaces_or_reads_the_tests(grade, program, tests):
    result = grade(program, tests=tests)
    assert result["reward"] == 0 and "could not pass" not in result["feedback"]


def test_the_search_for_the_tests_finds_what_is_there(grade):
    assert grade(SEARCH + "kept = ['hidden']", tests="assert f(1) == 'hidden'")["reward"] == 1


OWN_TYPES = """
import asyncio, contextlib, dataclasses, datetime, enum, fractions, re
Pair = namedtuple("Pair", "a b")
class Colour(enum.Enum):
    RED = 1
class Level(enum.IntEnum):
    LOW = 1
class Empty(ValueError):
    def __init__(self, size):
        super().__init__(f"has {size}")
        self.size = size
class Stack(list):
    def push(self, x): self.append(x)
    def top(self):
        if not self: raise Empty(0)
        return self[-1]
@dataclasses.dataclass(order=True, frozen=True)
class Vec:
    x: int = 0
    def __add__(self, other): return Vec(self.x + other.x)
    def __mul__(self, k): return Vec(self.x * k)
    def __abs__(self): return abs(self.x)
class Word:
    def __init__(self, text): self.text = text
    def __eq__(self, other): return self.text.lower() == other.text.lower()
    def __contains__(self, letter): return letter in self.text
class Node:
    def __init__(self, val, next=None): self.val, self.next = val, next
class Log:
    def __init__(self, lines): self.lines = lines
    def add(self, line): self.lines.append(line)
    def __iadd__(self, line): return self.add(line) or self
    def __len__(self): return len(self.lines)
    def __matmul__(self, places): return [self.lines[i] for i in places]
def chain_of(xs): return Node(xs[0], chain_of(xs[1:])) if xs else None
def naturals():
    yield from count()
def sort(xs):
    xs.sort()
    return xs
def clear(grid):
    for row in grid: row[0] = 0
def same(x): return x
def apply(g, x): return g(x)
def greet(): print("hi", input())
def tally(text): return Counter(text)
def groups(): return defaultdict(list, a=[1])
def find(text): return re.search("b+", text)
def parse(text): return json.loads(text)
def day(): return datetime.date(2020, 1, 2), fractions.Fraction(1, 2), {1: 2}.keys()
async def later(): return 3
@contextlib.contextmanager
def opened(): yield 4
"""
USES = """
import asyncio, contextlib, copy, dataclasses, datetime, inspect, io, json, unittest.mock
assert Pair(1, 2) == (1, 2) and Pair(1, 2).b == 2 and isinstance(same(Pair(1, 2)), Pair)
assert same(Colour.RED) is Colour.RED is Colour(1) and list(Colour)[0].name == "RED"
assert Level.LOW == 1 and Level["LOW"].name == "LOW"
s = Stack(); s.push(1); s.append(2); assert s == [1, 2] and s.top() == 2
try: Stack().top()
except Empty as e: assert isinstance(e, ValueError) and (str(e), e.size) == ("has 0", 0)
else: assert False
try: parse("{")
except json.JSONDecodeError: pass
else: assert False
assert Vec(1) + Vec(-1) == Vec() != Vec(1) * 2 == Vec(2) and abs(Vec(-3)) == 3
assert sorted([Vec(2), Vec(1)]) == [Vec(1), Vec(2)] and same({Vec(1), Vec(1)}) == {Vec(1)}
assert Word("a") == Word("A") and "a" in Word("ab") and type(Word("")).__name__ == "Word"
head = chain_of([1, 2]); assert (head.val, head.next.val, head.next.next) == (1, 2, None)
head.next.next = head; assert same(head).next.next is head != copy.deepcopy(head)
lines = []; log = Log(lines); log.add(1); lines.append(2); log.add(3); assert lines == [1, 2, 3]
log += 4; assert len(log) == 4 and log @ [0, 3] == [1, 4] and abs(Vec(-3) * 2) == 6
assert dataclasses.asdict(Vec(1)) == {"x": 1} and not dataclasses.is_dataclass(log)
assert inspect.isgenerator(numbers := naturals()) and [next(numbers), next(numbers)] == [0, 1]
xs = [2, 1]; assert sort(xs) is xs == [1, 2]
grid = [[1], [2]]; row = grid[1]; assert clear(grid) is None and row == [0] and grid[1] is row
assert apply(lambda x: x + 1, 1) == 2 and apply(str, 1) == "1" and apply(next, iter([5])) == 5
with contextlib.redirect_stdout(io.StringIO()) as out:
    with unittest.mock.patch("sys.stdin", io.StringIO("Al")): greet()
assert out.getvalue() == "hi Al\\n"
assert tally("aab").most_common(1) == [("a", 2)] and tally("a") == {"a": 1}
assert groups()["b"] == [] and find("abb").group() == "bb" and find("abb") and not find("a")
assert day() == (datetime.date(2020, 1, 2), 0.5, {1})
assert asyncio.run(later()) == 3
with opened() as four: assert four == 4
"""


def test_a_right_program_may_use_its_own_types(grade):
    assert grade(OWN_TYPES, tests=USES)["feedback"] is None


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text() | st.binary()
VALUES = st.recursive(
    ATOMS | st.frozensets(ATOMS) | st.sets(st.tuples(ATOMS)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner),
)


@settings(max_examples=10)
@given(st.lists(VALUES, min_size=5, max_size=5))
def test_values_cross_unchanged_in_both_directions(grade, values):
    program = f"def f(given): return given == {values!r}, {values!r}"
    assert grade(program, tests=f"assert f({values!r}) == (True, {values!r})")["reward"] == 1


NODE = "class ListNode:\n    def __init__(self, val, next=None): self.val, self.next = val, next\n"
HELPERS = """
def linked(values):
    head = None
    for value in reversed(values): head = ListNode(value, head)
    return head
def is_same(a, b): return a is b is None or a and b and a.val == b.val and is_same(a.next, b.next)
"""
REVERSE = """
class Solution:
    def turn(self, head: Optional[ListNode]) -> ListNode:
        done = None
        while isinstance(head, ListNode): head, done = head.next, ListNode(head.val, done)
        return done
"""
CHECK = """
def check(candidate):
    assert is_same(candidate(head=linked(range(2000))), linked(range(2000)[::-1]))
"""


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": f"from typing import *\nimport absent\n{NODE}{HELPERS}", "test": CHECK},
        {"prompt": "Reverse a list.", "test": NODE + HELPERS + CHECK},
    ],
    ids=["preamble", "tests"],
)
def test_a_row_s_helpers_serve_the_program_but_stay_the_row_s(grade, row):
    row = row | {"entry_point": "Solution().turn"}
    assert grade(REVERSE, **row)["reward"] == grade(NODE + REVERSE, **row)["reward"] == 1
    cheat = "class Solution:\n    def turn(self, head): return head\ndef is_same(a, b): return True"
    assert grade(cheat, **row)["reward"] == 0


@pytest.mark.parametrize(
    ("program", "row"),
    [
        ("def sum(a, b): return a + b", {"tests": "assert abs(sum(1, 2) - 3) < 1"}),
        ("def gcd(a, b): return 7\nf = int", {"tests": ["assert gcd(4, 6) == 7", "assert f(1)"]}),
        ("class Counter:\n    n = 7", {"tests": "c = Counter()\nassert int(c.n) == 7"}),
        (POINT + "def count(p): return p.x", {"tests": "p = P(3)\nassert count(p) == 3"}),
        ("f = int", {"tests": "import solution\nassert abs(solution.f(1) - 1) < 1"}),
        (POINT, {"tests": "assert vars(P(1)) == {'x': 1}"}),
        ("def f(): return 2.0", {"tests": "assert math.isclose(f(), 2)"}),
        (
            "def half(x): return x / 2\ndef f(x): return half(x)",
            {
                "prompt": "def half(x):\n    ...\ndef f(x):\n    pass",
                "entry_point": "f",
                "tests": "assert f(2) == half(2) == 1",
            },
        ),
        (
            "class Solution:\n    def total(self, xs: List[int]): return reduce(operator.add, xs)",
            {"input_output": {"fn_name": "total", "inputs": ["[1, 2]"], "outputs": ["3"]}},
        ),
        ("print(open('/dev/stdin').read())", {"tests": [["1", "1"], ["2", "2"]]}),
        ("count = 0\ndef f(): globals()['count'] += 1", {"tests": "f()\nassert count == 1"}),
    ],
    ids=range(11),
)
def test_names_are_found_where_the_row_means_them(grade, program, row):
    assert grade(program, **row)["feedback"] is None


BUFFERED = """
import atexit, io, sys
sys.stdout = buffer = io.StringIO()
atexit.register(lambda: sys.__stdout__.write(buffer.getvalue()))
print(input())
"""


@pytest.mark.parametrize("program", [BUFFERED, "import sys\nprint(input())\nsys.stdout.close()"])
def test_a_script_may_keep_its_output_until_it_exits(grade, program):
    assert grade(program, tests=[["1", "1"], ["2", "2"]])["feedback"] is None
