"""Settings in the forms of a wandb sweep, Hydra and TRL, and under verl's and TRL's names."""

import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from glassloop.configs.counterparts import COUNTERPARTS
from glassloop.configs.loader import load_config, settings
from glassloop.errors import UserError
from glassloop.scripts import train
from glassloop.scripts.cli import main

ROWS = [row for rows in COUNTERPARTS.values() for row in rows]
PAGE = (ROOT / "docs/migrating.md").read_text()


@pytest.fixture
def parsed(monkeypatch):
    """The config that `glassloop train` would train with, given these arguments."""
    configs = []
    monkeypatch.setattr(train, "train", configs.append)

    def parse(*arguments):
        assert main(["train", *arguments]) == 0
        return configs.pop()

    return parse


def refusal(*overrides, source="quickstart"):
    with pytest.raises(UserError) as error:
        load_config(source, overrides)
    return str(error.value)


@pytest.mark.parametrize("form", ["args", "args_no_equals"])
def test_a_sweep_s_values_arrive_as_they_were(parsed, form):
    values = {
        "train.lr": 1e-06,
        "train.betas": [0.5, 0.9],
        "objective.dual_clip": None,
        "objective.entropy_coef": -0.5,
        "objective.mask_truncated": True,
        "data.shuffle": False,
        "data.system": "Answer: it's after #### é🙂\nand no more",
        "data.prompt_format": "{question} Think first.",
        "data.template_args": {"enable_thinking": False, "tools": None},
        "rollout.stop": ["\n\n", "</answer>"],
        "teacher.instruction": "",
        "run.name": "007",
        "run.wandb": "off",
    }
    command = {"args": {key: {"value": value} for key, value in values.items()}}
    tree = parsed("quickstart", *create_sweep_command_args(command)[form]).model_dump(mode="json")
    assert {key: tree[key.split(".")[0]][key.split(".")[1]] for key in values} == values


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("--train.lr=1 train.lr=2 --train.steps 3", "train.lr=2 train.steps=3"),
        ("train.lr=2 --train.lr 1", "train.lr=1"),
        ("+train.lr=1 ++train.steps=3", "train.lr=1 train.steps=3"),
        ("--rollout.sleep train.lr=1", "rollout.sleep=true train.lr=1"),
        ("--data.prefill --rollout.sleep", "data.prefill=true rollout.sleep=true"),
        ("--data.train a.csv b/c --data.eval=null", "data.train=[a.csv,b/c] data.eval=null"),
        ("--data.train=[a,b] --train={lr:\\ 1}", "data.train=[a,b] train.lr=1"),
    ],
)  # fmt: skip
def test_other_forms_mean_the_same_as_ours(parsed, given, meant):
    assert parsed(*shlex.split(given)) == load_config("quickstart", meant.split())


def test_flags_and_plain_overrides_keep_their_meaning(parsed, monkeypatch):
    assert parsed("run.name=None").run.name == "None"
    monkeypatch.setattr(train, "_dry_run", (checked := []).append)
    for flag in ("--dry-run", "--dry"):
        assert main(["train", flag, "quickstart", "--train.lr", "1", flag]) == 0
    assert [config.train.lr for config in checked] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("train +actor_rollout_ref.actor.optim.lr=1e-6", "It comes from verl: use train.lr."),
        ("train ++data.apply_chat_template_kwargs.enable_thinking=0", "use data.template_args."),
        ("train rollout.n=4", "use rollout.samples_per_prompt."),
        ("train custom_reward_function.path=a.py", "use reward.name."),
        ("train actor_rollout_ref.actor.grad_clip=1", "use train.max_grad_norm."),
        ("train critic.optim.lr=1", "remove it. There is no critic."),
        ("train actor_rollout_ref.nccl_timeout=1", "nccl_timeout. docs/migrating.md lists"),
        ("train trainer.steps=1", "Did you mean train.steps?"),
        ("train --num_generations 4", "It comes from TRL: use rollout.samples_per_prompt."),
        ("train --use_vllm --max-steps 3", "use train.steps."),
        ("train --lora_target_modules q_proj v_proj", "use model.lora_targets."),
        ("train --config mine.yaml", "glassloop train FILE"),
        ("train --model Qwen/Qwen3-0.6B", "model.name=NAME"),
        ("train train.learning_rate=1", "use train.lr."),
        ("train train.beta=1", "Did you mean objective.beta?"),
        ("train --train.step=1", "Did you mean train.steps?"),
        ("eval --num_generations_eval=4", "use eval.samples_per_prompt."),
        ("check quickstart --json --bf16", "use model.dtype."),
    ],
)  # fmt: skip
def test_a_foreign_setting_is_answered_with_ours(arguments, said, capsys):
    assert main(arguments.split()) == 2
    assert said in capsys.readouterr().err


def test_each_setting_in_a_file_is_answered(tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(
        "data: {train_files: a.parquet}\n"
        "actor_rollout_ref:\n"
        "  model: {path: m, use_shm: true, use_liger: true}\n"
        "  actor.optim.lr: 1e-6\n"
        "beta: 0.1\n"
    )
    _, *lines = refusal(source=path).splitlines()  # The first says that model.name is not set.
    assert [re.findall(r"use (\w+\.\w+)", line) for line in lines] == [
        ["data.train"], ["model.name"], ["train.lr"], [], ["objective.kl_coef", "objective.beta"],
    ]  # fmt: skip
    assert "use_shm, and 1 more under actor_rollout_ref" in lines[3]


def test_every_name_in_the_table_is_answered():
    for row in ROWS:
        verl = [
            re.sub(r"^(?=(actor|rollout|model)\.)", "actor_rollout_ref.", key)
            for key in row.verl.split()
        ]
        for key in {*verl, *row.trl.split()} - settings().keys():
            said = refusal(f"{key}=1", source=None)
            assert all(ours in said for ours in row.ours.split()) and row.note in said, key


def test_the_table_names_only_settings_that_we_have():
    assert {key for row in ROWS for key in row.ours.split()} <= settings().keys()


def test_the_table_names_only_settings_that_trl_has():
    """Read as text, since importing TRL's trainers takes many seconds."""
    if not (trl := find_spec("trl")):
        pytest.skip("TRL is not installed")
    folder = Path(trl.origin).parent
    paths = [
        *folder.glob("trainer/*_config.py"),
        folder / "trainer/grpo_trainer.py",
        folder / "experimental/gkd/gkd_config.py",
        folder / "scripts/utils.py",
        Path(find_spec("transformers").origin).with_name("training_args.py"),
    ]
    text = "\n".join(path.read_text("utf-8") for path in paths)
    declared = {*re.findall(r"^ +(\w+): ", text, re.M), *re.findall(r'"--(\w+)"', text)}
    assert {key for row in ROWS for key in row.trl.split()} <= declared


def test_the_page_is_current_and_shows_the_real_error(capsys):
    generated = "\n".join(runpy.run_path(ROOT / "docs/generate.py")["migrating"]())
    assert generated == PAGE, "run `make docs`"
    command, said = re.search(r"\$ glassloop (.*?)\n(.*?)```", PAGE, re.S).groups()
    assert main(command.split()) == 2 and capsys.readouterr().err == said
