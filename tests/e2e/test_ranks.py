"""The tests of updates and of weight syncs again, with each of two ranks running them in step."""

import re

import pytest
from support import ROOT
from support.runs import torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("file", "selection"),
    [
        ("test_updates.py", "test_"),
        ("test_distillation.py", "test_"),
        ("test_objectives.py", "own_advantage or all_ranks or other_terms"),
        ("test_by_source.py", "plain"),
        ("test_lora.py", "test_updates_follow or test_updates_distil or test_updates_in_16"),
        ("test_engines.py", "large_updates and llama"),
    ],
)
def test_on_two_ranks(file, selection):
    (path,) = ROOT.glob(f"tests/**/{file}")
    output = torchrun(
        "pytest", path, "-k", selection, "-xq", "--tb=short", "-p", "no:cacheprovider"
    )
    assert len(re.findall(r"\d+ passed", output)) == 2, output
