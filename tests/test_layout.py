"""The rules of the package's layout, and the pages that are generated from it."""

import ast
import re
import runpy

import pytest
from support import ROOT

from glassloop.configs.loader import settings

PACKAGE = ROOT / "glassloop"
LEVELS = {"__main__.py": 4, "scripts": 3, "trainer": 2, "rollout": 1, "metrics": 1}


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(PACKAGE), name.name) for name in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.relative_to(PACKAGE), node.module


def test_imports_run_one_way():
    ours = [(path, name.split(".")[1]) for path, name in imports() if name.startswith("glassloop.")]
    assert len(ours) > 100
    for path, target in ours:
        if target in LEVELS and target != path.parts[0]:
            assert LEVELS[target] < LEVELS.get(path.parts[0], 0), f"{path} imports {target}"


@pytest.mark.parametrize(
    ("library", "module"),
    [
        ("vllm", "rollout/engines/vllm_engine.py"),
        ("deepspeed", "trainer/model/zero.py"),
        ("peft", "trainer/model/lora.py"),
        ("wandb", "metrics/sinks/wandb_sink.py"),
    ],
)
def test_each_outside_system_has_one_module(library, module):
    assert {str(path) for path, name in imports() if name.split(".")[0] == library} == {module}


@pytest.mark.parametrize("page", ["configuration", "recipes", "metrics", "rules"])
def test_generated_pages_are_current(page):
    expected = "\n".join(runpy.run_path(ROOT / "docs" / "generate.py")[page]())
    assert (ROOT / "docs" / f"{page}.md").read_text() == expected, "run `make docs`"


def test_the_monitoring_page_prints_what_it_says(capsys):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[-1]
    exec(code)
    assert float(capsys.readouterr().out) == pytest.approx(float(code.rsplit("# ")[-1]))


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_settings_that_verl_s_and_trl_s_map_to_exist():
    ours = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/migrating.md").read_text(), re.M)
    named = set(re.findall(r"`([\w.]+)", " ".join(ours)))
    assert len(named) > 40 and named <= settings().keys()
