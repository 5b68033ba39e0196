"""The shipped recipes, and files that extend others."""

import re

import pytest
from support.runs import run_a_step

from glassloop import UserError, load_config
from glassloop.configs.loader import RECIPES, describe
from glassloop.scripts.cli import main


def test_each_is_listed_with_its_hardware(capsys):
    assert main(["recipes"]) == 0
    listed = capsys.readouterr().out
    for name in RECIPES:
        about, hardware = describe(name)
        assert re.search(rf"^{name} +{re.escape(about)}\n +{re.escape(hardware)}$", listed, re.M)
        assert re.search("has been run|Not yet run|any hardware", hardware)
    assert main(["recipes", "dapo"]) == 0 and "clip_high" in capsys.readouterr().out
    assert main(["recipes", "dappo"]) == 2 and "Did you mean dapo?" in capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in RECIPES if re.search("dapo|gspo", name)])
def test_a_clip_has_several_updates_to_act_on(name):
    config = load_config(name, ["model.name=m"])
    assert config.train.updates_per_step > 1 and config.objective.clip_high


def test_the_reference_run_has_its_settings():
    config = load_config("sdpo_sciknoweval")
    assert (config.rollout.prompts_per_step, config.rollout.samples_per_prompt) == (32, 8)
    assert (config.eval.samples_per_prompt, config.train.lr) == (16, 1e-5)
    assert config.teacher.self_distill and not config.objective.policy_weight


def test_a_file_extends_recipes_and_the_files_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("train: {lr: 0.5, steps: 7}")
    (tmp_path / "mine.yaml").write_text("extends: [gsm8k_dapo, base.yaml]\ntrain.steps: 9")
    config = load_config(tmp_path / "mine.yaml", ["train.save_every=3"])
    assert (config.train.lr, config.train.steps, config.train.save_every) == (0.5, 9, 3)
    assert (config.train.updates_per_step, config.reward.name) == (4, "math")


@pytest.mark.parametrize(
    ("base", "message"),
    [("mine.yaml", "extends itself"), ("dappo", "Did you mean dapo"), ("{a: 1}", "no config file")],
)
def test_a_bad_base_is_named(tmp_path, base, message):
    (tmp_path / "mine.yaml").write_text(f"extends: {base}")
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if "served" not in name])
def test_every_recipe_runs_a_step(models, tmp_path, recipe):
    """test_served.py runs the others."""
    local = load_config(recipe, ["model.name=m"]).teacher.model
    teacher = [f"teacher.model={models('teacher')}"] if local else []
    run_a_step(recipe, models("roomy"), tmp_path, *teacher)
