"""The tests of updates and of weight syncs again, with each of two ranks running them in step."""

import re

import pytest
from support import ROOT
from support.runs import torchrun

pytestmark = pytest.mark.slow

SELECTIONS = {
    "test_updates.py": "test_",
    "test_distillation.py": "test_",
    "test_objectives.py": "own_advantage or all_ranks or other_terms",
    "test_segments.py": "gradient",
    "test_by_source.py": "plain",
    "test_lora.py": "test_updates_follow or test_updates_distil or test_updates_in_16",
    "test_saving.py": "that_fails",
    "test_signals.py": "to_one_rank",
    "test_engines.py": "large_updates and llama",
}


def test_on_two_ranks():
    """One launch runs them all, since the ranks take long to start."""
    paths = [path for file in SELECTIONS for path in ROOT.glob(f"tests/**/{file}")]
    assert [path.name for path in paths] == list(SELECTIONS)
    selection = " or ".join(f"({file} and ({tests}))" for file, tests in SELECTIONS.items())
    options = "-xq", "-rpfE", "--tb=short", "-p", "no:cacheprovider"
    output = torchrun("pytest", *paths, "-k", selection, *options, timeout=1500)
    assert len(re.findall(r"\d+ passed", output)) == 2, output
    assert set(re.findall(r"PASSED \S*?(\w+\.py)::", output)) == SELECTIONS.keys(), output
