"""Which rows a curriculum takes, and the histories that it goes by."""

import runpy
from collections import Counter
from types import SimpleNamespace

import pytest
from support import ROOT
from support.tiny import configure, make_groups

from glassloop import UserError
from glassloop.rollout.curriculum import KEPT_GROUPS, Curriculum
from glassloop.rollout.order import DataOrder
from glassloop.trajectory import Grade


@pytest.fixture
def weighed(tmp_path, cluster):
    (tmp_path / "mine.py").write_text("def weigh(row, history): return row['weight']")

    def make(*weights):
        rows = [SimpleNamespace(problem=SimpleNamespace(row={"weight": w})) for w in weights]
        config = configure("m", f"data.curriculum={tmp_path}/mine.py:weigh")
        return Curriculum(config, rows, DataOrder(len(rows), True, 0))

    return make


def test_a_row_is_used_in_proportion_to_its_weight(weighed):
    counts = Counter(weighed(1, 0.5, 0.1, 0).take(3200))
    assert [counts[row] for row in range(4)] == pytest.approx([2000, 1000, 200, 0], rel=0.15)


def test_tiny_weights_still_give_a_row_and_never_one_of_weight_0(weighed):
    assert weighed(0, 1e-12, 0).take(3) == [1, 1, 1]


@pytest.mark.parametrize("weight", [0, 2, -1, float("nan"), None, "1"])
def test_weights_that_choose_nothing_end_the_run(weighed, weight):
    with pytest.raises(UserError, match="weight"):
        weighed(weight, weight).take(1)


def test_skip_solved_goes_by_the_latest_groups_and_drops_no_row():
    skip_solved = runpy.run_path(ROOT / "examples" / "curriculum.py")["skip_solved"]
    flat, mixed = [1, 1], [0, 1]
    chances = [skip_solved({}, [mixed] + [flat] * count) for count in range(KEPT_GROUPS)]
    assert chances == sorted(chances, reverse=True) and chances[0] == 1 > chances[1]
    assert chances[-1] > 0
    assert skip_solved({}, []) == skip_solved({}, [flat, flat, mixed]) == 1


def test_a_history_holds_the_scores_of_completed_steps(weighed):
    curriculum, (group,) = weighed(1, 1), make_groups([[1, 0, 1]])
    group.index, group.trajectories[2].grade = 1, Grade(error="failed")
    for step in range(KEPT_GROUPS + 2):
        curriculum.note([group])
        assert len(curriculum.histories.get(1, ())) == min(step, KEPT_GROUPS)
        curriculum.complete_step()
    assert curriculum.histories == {1: ((1, 0),) * KEPT_GROUPS}
