"""The config loader, and the command's answer to each kind of mistake."""

import json
import subprocess
import sys
from copy import deepcopy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gpus import need_cpu_vllm

from glassloop import Config, UserError, load_config
from glassloop.configs.loader import RECIPES, dump_config
from glassloop.configs.loader import settings as known_keys
from glassloop.scripts.cli import main


def test_override_values_are_yaml():
    config = load_config(
        "quickstart",
        [
            "data.train=[a.jsonl,b.parquet]",
            "data.eval=null",
            "train.lr=1e-6",
            "run.wandb=off",
            "run.name=007",
            "rollout.stop=no",
            "reward.name={math: 1, f.py:g: 0.5}",
            "train.deepspeed.zero_optimization.overlap_comm=true",
            "data.system=a=b",
        ],
    )
    assert (config.data.train, config.data.eval) == (["a.jsonl", "b.parquet"], [])
    assert (config.train.lr, config.run.wandb, config.run.name) == (1e-6, "off", "007")
    assert (config.rollout.stop, config.data.system) == (["no"], "a=b")
    assert config.reward.name == {"math": 1, "f.py:g": 0.5}
    assert config.train.deepspeed == {"zero_optimization": {"overlap_comm": True}}


@pytest.mark.parametrize(
    "text", ["007", "0x1F", "0o7", "2025-01-31", "2025-01-31T10:00:00Z", "12:30", ".inf", "=", "no"]
)
def test_only_plain_numbers_are_numbers(text):
    config = load_config(None, ["model.name=m", f"data.template_args.x={text}"])
    assert config.data.template_args == {"x": text}


def test_a_saved_config_suits_a_reader_of_yaml_1_1():
    values = {"z": 1e-6, "texts": ["off", "010", "1e3", ".5e3", "2025-01-31", "é  \\ \n" * 50]}
    text = dump_config(Config(model={"name": "m"}, data={"template_args": values}))
    assert text.startswith("format_version: 1\nmodel:\n  name: m\n") and text.isascii()
    assert yaml.safe_load(text)["data"]["template_args"] == values
    assert "- '1e3'\n" in text and "z: 1.0e-06\n" in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_starts_from_the_defaults_however_it_was_saved(tmp_path, encoding):
    text = "model:\r\n  name: m\r\neval:\r\ndata.system: Réponds très brièvement – merci\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    expected = Config(model={"name": "m"}, data={"system": "Réponds très brièvement – merci"})
    assert load_config(tmp_path / "c.yaml") == expected


@given(st.text(min_size=1) | st.sampled_from(["1e3", "off", "010", "null", "<<"]), st.floats(0, 1))
def test_a_saved_config_reads_back_the_same(tmp_path_factory, text, lr):
    config = Config(model={"name": text}, rollout={"stop": [text]}, train={"lr": lr})
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text(dump_config(config))
    assert load_config(path) == config
    assert yaml.safe_load(path.read_text())["model"]["name"] == text


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(max_codepoint=0xFFFF, exclude_categories=["Cs"])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@given(st.lists(st.tuples(st.lists(st.sampled_from("xyz"), min_size=1, max_size=3), VALUES)))
def test_overrides_in_json_give_what_plain_assignments_do(assignments):
    expected = {}
    for path, value in deepcopy(assignments):
        place = expected
        for part in path[:-1]:
            place[part] = place[part] if isinstance(place.get(part), dict) else {}
            place = place[part]
        place[path[-1]] = value
    overrides = [f"data.template_args.{'.'.join(p)}={json.dumps(v)}" for p, v in assignments]
    assert load_config(None, ["model.name=m", *overrides]).data.template_args == expected


@settings(max_examples=400)
@given(
    st.sampled_from([*known_keys(), "train", "", "a..b", "train.lr.x"]),
    st.lists(st.sampled_from([*"[]{}:,&*!|>'\"#-? \n01ae.\0", "!!int", "!!set", "<<", "null"])),
)
def test_any_override_is_taken_or_explained(key, pieces):
    try:
        config = load_config(None, ["model.name=m", f"{key}={''.join(pieces)}"])
    except UserError as error:
        assert str(error)
    else:
        assert yaml.safe_load(dump_config(config))["format_version"] == 1


def test_an_override_leaves_an_alias_of_its_mapping_alone(tmp_path):
    text = "model: {name: m}\ndata: {template_args: &a {x: 1}}\nrollout: {engine_args: *a}"
    (tmp_path / "c.yaml").write_text(text)
    config = load_config(tmp_path / "c.yaml", ["data.template_args.x=2"])
    assert (config.data.template_args, config.rollout.engine_args) == ({"x": 2}, {"x": 1})


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_loads(recipe):
    assert load_config(recipe, ["model.name=m"]).model.name == "m"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {name: m}\ntrain: {lr: 1}\ntrain: {steps: 2}", "line 3: train is set twice"),
        ("model: {name: !!python/name:os.getcwd }", "not valid YAML, line 1"),
        ("model: {<<: {name: m}, dtype: auto, dtype: float32}", "line 1: dtype is set twice"),
        ("%YAML 2.0\n---\nmodel: {name: m}", "line 1: found incompatible YAML"),
        ("- a", "must hold sections"),
        ("", "model.name is not set"),
        ("format_version: 2", "newer glassloop"),
        ("model: !!python/object/apply:os.mkdir [made]", "not valid YAML, line 1"),
        ("model: {name: !!bool maybe}", "cannot be read as YAML"),
        ("model: &a {name: *a}", "over 50 levels"),
        ("model: " + "[" * 5000 + "]" * 5000, "over 50 levels"),
        (
            "a0: &a0 {k: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "over 100,000 values",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "c.yaml")


MISTAKES = {
    "nothing.yaml": "no config file or recipe 'nothing.yaml'",
    "quikstart": "Did you mean quickstart?",
    "data.train=missing.jsonl": "missing.jsonl",
    "data.eval=data/missing.jsonl": "missing.jsonl",
    "data.train=empty.jsonl": "empty.jsonl",
    "data.train=own.jsonl": "choose another reward.name",
    "data.train=null": "data.train is not set",
    "train.step=3": "Unknown key train.step. Did you mean train.steps?",
    "trian.lr=1": "Did you mean train?",
    "lr=1": "Did you mean train.lr?",
    "rollout.lr=1": "Did you mean train.lr?",
    "train=3": "train is a section",
    "train.lr=fast": "Bad value 'fast' for train.lr",
    "train.lr=nan": "finite number",
    "train.steps=0": "greater than or equal to 1",
    "train.steps=true": "Bad value True for train.steps",
    "train.zero_stage=4": "train.zero_stage",
    "train.updates_per_step=7": "lower train.updates_per_step",
    "rollout.temperature=0": "rollout.temperature",
    "rollout.engine=sglang": "'vllm' or 'transformers'",
    "data.train=[a": "quote it twice",
    "reward.name=mth": "Did you mean math?",
    "reward.name=nowhere.py:f": "nowhere.py",
    "run.resume=true": "set run.dir",
    "run.resume=.": "is not a checkpoint",
    "run.dir=.": "already holds a run",
    "run.dir=empty.jsonl/below": "run.dir",
    "run.wandb=online": "wandb login",
    "model.name=./nowhere": "no folder ./nowhere",
    "model.name=.": "Cannot open the model",
    "rollout.max_new_tokens=600": "context of 512 tokens",
    "rollout.engine_args.max_num_seq=4": "Did you mean max_num_seqs?",
    "rollout.engine_args.logprobs_mode=raw_logits": "sets rollout.engine_args.logprobs_mode itself",
    "rollout.engine_args.max_model_len=20": "data.max_prompt_tokens",
    "rollout.engine_args.speculative_config.method=ngram": "a log-prob of NaN",
    "rollout={carry_over: true, spare_prompts: 99}": "lower rollout.spare_prompts",
    "rollout.max_staleness=0": "is for rollout.servers",
    "rollout.servers=127.0.0.1:8000": "must start with http://",
    "rollout.servers=http://127.0.0.1:1,http://127.0.0.1:2": "as in [http://",
    "rollout.servers=[http://127.0.0.1:1, http://127.0.0.1:1/v1]": "twice",
    "rollout.servers=http://me:word@127.0.0.1:1": "may hold no login",
    "rollout={servers: 'http://127.0.0.1:1', engine: transformers}": "Rollout servers run vLLM",
    "rollout={servers: 'http://127.0.0.1:1', tensor_parallel: 2}": "start each server with its own",
    "train={compile: true, zero_stage: 3}": "train.compile=false",
    "rollout.engine_args.hf_token=hf_abc": "may hold no key",
    "train.deepspeed.comet.api_key=abc": "train.deepspeed.comet.api_key may hold no key",
    "data.train=https://me:word@127.0.0.1/a.jsonl": "data.train may hold no key or login",
    "rollout.engine_args.tensor_parallel_size=2": "Set rollout.tensor_parallel",
    "rollout.tensor_parallel=2": "needs a multiple of 2 ranks",
    "rollout={tensor_parallel: 2, engine: transformers}": "Only vLLM",
    "rollout.temperature=3": "less than or equal to 2",
    "train.deepspeed.gradient_accumulation_steps=4": "train.micro_batch_tokens",
    "train.deepspeed.zero_optimization.stge=3": "stge",
    "train.deepspeed.gradient_cliping=3": "gradient_clipping",
    "train.deepspeed.zero_optimization.stage=3": "train.zero_stage",
    "objective.distill_weight=1": "needs a teacher",
    "objective.on_policy_fraction=0.5": "set objective.distill_weight",
    "objective.distill_estimator=sampled": "objective.beta=1",
    "teacher.model=./nowhere": "Set teacher.model to a folder",
    "teacher.model=foreign": "another tokenizer than model.name: 2 tokens differ",
    "teacher={model: foreign, self_distill: true}": "one teacher",
    "teacher.url=localhost:1": "must start with http://",
    "reward.name=null": "has no reward",
    "rollout.env=calculater": "Did you mean calculator?",
    "rollout.env=nowhere.py:Env": "nowhere.py of rollout.env does not exist",
    "rollout.env=json:JSONDecoder": "def JSONDecoder(row)",
}


@pytest.mark.parametrize("argument", MISTAKES)
def test_a_mistake_exits_2_before_any_weights_load(argument, models, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if argument.startswith("rollout.engine_args"):
        need_cpu_vllm()
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "own.jsonl").write_text('{"prompt": "The capital of France?", "answer": "Paris"}')
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "foreign").symlink_to(models("foreign"))
    model = f"model.name={models()}"
    capfd.readouterr()
    assert main(["train", *([model, argument] if "=" in argument else [argument])]) == 2
    out, err = capfd.readouterr()
    assert MISTAKES[argument] in err and "Traceback" not in err and "Loading" not in out
    assert not (tmp_path / "runs").exists()


def test_a_mistake_in_the_data_is_reported_before_torch_is_imported():
    code = (
        "import sys; from glassloop.scripts.cli import main;"
        "assert main(['train', 'data.train=missing.csv']) == 2; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_dry_run_shows_a_prompt_and_writes_nothing(models, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1?\\u001b[2J", "answer": 2}')
    (tmp_path / "broken.py").write_text("def f(response, answer, row): return row['gold']")
    arguments = [
        "train",
        f"model.name={models()}",
        "--dry-run",
        "data.train=rows.jsonl",
        "data.eval=",
    ]
    assert main([*arguments, "reward.name=math"]) == 0
    out = capfd.readouterr().out
    assert "<s>user: 1 + 1?\\x1b[2J\nassistant:" in out and "own answer scores 1.0" in out
    assert main([*arguments, "reward.name=broken.py:f"]) == 2
    assert "KeyError: 'gold'" in capfd.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_key_with_no_value_in_braces_is_null():
    assert load_config("quickstart", ["data={eval:, train: basics}"]).data.eval == []
    assert load_config("quickstart", ["data={eval:}"]).data.eval == []
