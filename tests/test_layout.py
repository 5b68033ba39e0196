"""The rules of the package's layout, and the pages that are generated from it."""

import ast
import re
import runpy
from collections import Counter
from importlib.util import resolve_name

import pytest
from support import ROOT

from glassloop.configs.loader import settings

PACKAGE = ROOT / "glassloop"
LEVELS = {"__main__": 4, "scripts": 3, "trainer": 2, "rollout": 1, "metrics": 1}
CORE = [
    "trajectory.py", "advantages.py", "rollout/collect.py", "trainer/loop.py", "trainer/update.py",
    "trainer/loss.py",
]  # fmt: skip


def imported_names(code, package="glassloop"):
    """The full dotted name of all that the code imports, in any form."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports():
    for path in PACKAGE.rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for name in imported_names(path.read_text(), package):
            yield path.relative_to(PACKAGE), name


def test_every_form_of_import_is_seen():
    code = "import glassloop.trainer\nfrom glassloop import trainer\nfrom .. import trainer"
    assert list(imported_names(code, "glassloop.rollout")) == ["glassloop.trainer"] * 3


def test_imports_run_one_way():
    ours = [(path, name.split(".")[1]) for path, name in imports() if name.startswith("glassloop.")]
    assert len(ours) > 100
    for path, target in ours:
        source = path.parts[0].removesuffix(".py")
        if target in LEVELS and target != source:
            assert LEVELS[target] < LEVELS.get(source, 0), f"{path} imports {target}"


def test_only_the_teachers_folder_knows_their_kinds():
    kinds = re.compile(r"glassloop.trainer.teachers.(local|served|ema|by_source)")
    assert {path.parent.name for path, name in imports() if kinds.match(name)} == {"teachers"}
    asks = re.compile(r"if .*teacher\.(kind|self_distill|url|model)\b")
    found = {path.parent.name for path in PACKAGE.rglob("*.py") if asks.search(path.read_text())}
    assert found <= {"teachers", "configs"}


def test_no_folder_has_more_than_16_files():
    paths = [path for top in (PACKAGE, ROOT / "tests") for path in top.rglob("*.py")]
    folder, count = Counter(path.parent for path in paths).most_common(1)[0]
    assert count <= 16, folder


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [n for n in imported_names(path.read_text()) if n.startswith("test_")], path


def test_the_readme_gives_the_size_of_the_core():
    said = re.search(r"six files of about (\d+) lines", (ROOT / "README.md").read_text())
    lines = sum(len((PACKAGE / name).read_text().splitlines()) for name in CORE)
    assert lines == pytest.approx(int(said[1]), rel=0.05)


@pytest.mark.parametrize(
    ("library", "modules"),
    [
        (
            "vllm",
            "rollout/engines/vllm_engine.py rollout/engines/vllm_cpu.py "
            "rollout/engines/vllm_rounds.py rollout/servers/links.py rollout/serving/main.py "
            "rollout/serving/scoring.py rollout/serving/worker.py",
        ),
        ("deepspeed", "trainer/model/zero.py"),
        ("peft", "trainer/model/lora.py trainer/model/adapter.py"),
        ("wandb", "metrics/sinks/wandb_sink.py scripts/logs/wandb_runs.py"),
    ],
)
def test_each_outside_system_has_modules_of_its_own(library, modules):
    found = {str(path) for path, name in imports() if name.split(".")[0] == library}
    assert found == set(modules.split())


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
