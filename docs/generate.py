"""Writes the pages that come from the code: `make docs`. A test keeps them current."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from pydantic_core import to_jsonable_python

from glassloop.configs.counterparts import COUNTERPARTS
from glassloop.configs.loader import RECIPES, describe, settings
from glassloop.metrics import validation
from glassloop.metrics.diagnosis.rules import RULES
from glassloop.metrics.families import FAMILIES, METRICS

NOTICE = "<!-- Written by docs/generate.py from {}. Edit that, then run `make docs`. -->\n"

CONFIGURATION = """\
```sh
glassloop train [CONFIG] [key=value ...]
```

CONFIG is a YAML file or a [recipe](recipes.md), and starts from the defaults below, or from those
that it `extends`. Without one, the `quickstart` recipe is the start. `model.name`, `data.train`
and `reward.name` are enough to train. Paths are relative to the working folder.

A value after `=` is YAML 1.2: `data.train=[a.jsonl,b.parquet]` is a list, `data.eval=null` turns
validation off, `1e-6` is a number and `off` is text. `--dry-run` checks the config, the data and
the reward and shows one rendered prompt, without loading weights. A mistake exits with status 2.
"""

NOTATION = """\
[Monitoring](monitoring.md) explains the splits and where the numbers go.

| Term | Meaning |
|---|---|
| Log-prob | A sampled token's log-probability at the sampling temperature. The keys under `gkd/` use `objective.temperature` instead. |
| Trainer and engine | The mismatch metrics compare the trainer's log-probs before the step with those that the sampling engine reported. |
| Importance ratio | A token's probability under the trainer, divided by that under the engine |
| Importance weight | A token's importance ratio or, with `objective.importance=sequence`, the product of its response's ratios |
| Policy ratio | A token's probability during the update, divided by that before the step. With `objective.ratio=sequence` it is the geometric mean over the response. |
| k3 estimator | The KL from p to q, estimated on p's samples as e^u - u - 1, where u = log q - log p |

A meaning describes the value of one token, sample or group, and the [reducer](#reducers) says how
those values are combined. Only tokens that the model wrote count, including its EOS. A key is left
out if nothing was measured for it, as for an empty split or a phase that did not run.
"""  # noqa: E501

VALIDATION = """\
Each statistic is taken per prompt and then averaged over the prompts, for k = 2, 4, 8, ... and n.
They are exact, where verl draws a bootstrap. `<var>` is `acc`, `reward`, `score` or a further
number from the reward; length penalties do not apply. A source's `acc/mean@n`, `acc/best@n` and
`acc/maj@n` are under `val-core/`, and all the rest under `val-aux/`. With
[many sources](monitoring.md#many-sources) their number is capped, and `val-cap/` tells of that.

| Key | What it holds |
|---|---|
| `<source>/<var>/{mean,std}@n` | A statistic of all n samples |
| `<source>/<var>/{best,worst,maj}@k/{mean,std}` | The mean and standard deviation of a pick among k draws |
| `<source>/acc/pass@k` | pass@k |
| `<source>/{prompts,errors,timeouts,unjudged}` | Counts |
| `<source>/<category>/...` | The `<var>` keys and `prompts`, for one category |
| `<source>/gkd/...` | With a local or served teacher: the `gkd/` keys that are means over tokens, with their splits, on this source's samples. `gkd/loss` is under `val-core/`. |
| `num_turns/{mean,max,min}` | An episode's turns, counted as in training |
"""  # noqa: E501


RECIPE_USE = """\
```sh
glassloop recipes                     # this list
glassloop recipes lora > mine.yaml    # a copy to change
glassloop train mine.yaml --dry-run
```

A file can start from others, as in `extends: [gsm8k_grpo, dapo]`. Each is a recipe or a path from
that file's folder. Later ones win key by key, then the file's own keys, then the command line's.

The tests run every recipe for a step, with a tiny model and local data. The settings of those for
GPUs are untuned starting points, and their models and data sets have not been downloaded.
[Performance](performance.md#what-the-recipes-learn) has what the small ones learn.
"""

MIGRATING = """\
Your [data files](data.md) train as they are, and
[verl's metric names](monitoring.md#differences-from-verl) are logged.

Your [reward functions](own_rewards.md#groups-and-other-trainers-functions) work as they are too.

Settings have other names. If you give one of those below, on the command line or in a YAML file,
the error names ours:

```console
$ glassloop train actor_rollout_ref.rollout.n=16 --learning_rate 1e-5
glassloop: error: Unknown key actor_rollout_ref.rollout.n. It comes from verl: use rollout.samples_per_prompt.
Unknown key learning_rate. It comes from TRL: use train.lr.
```

Our own keys may be written as `key=value`, `+key=value`, `--key=value` or `--key value`.

The names are those of TRL 1.20 and of verl's `ppo_trainer.yaml` at commit `1dda039`. In verl's
column, `actor.`, `rollout.` and `model.` are under `actor_rollout_ref`.
"""  # noqa: E501

DEFAULTS = """\
| | glassloop | verl | TRL |
|---|---|---|---|
| Advantages | GRPO's | GAE, with a critic | GRPO's |
| Correction for engine mismatch | By token, capped at 2 | None | By sequence, masked above 3 |
| Cap on the policy ratio where the advantage is negative | 3 | 3 | None |
| The KL term is multiplied by the policy ratio | No | No | Yes (`use_bias_correction_kl`) |
| Weight decay | 0 | 0.01 | 0 |
| Learning rate schedule | Constant | Constant | Linear |
| Checkpoints during a run | A temporary one every 30 minutes | None | Every 500 steps |
| An output folder that already holds results | Refused | Resumed | Reused |
"""


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def configuration() -> Iterator[str]:
    yield from ("# Configuration\n", NOTICE.format("glassloop/configs/schema.py"), CONFIGURATION)
    for section, keys in groupby(settings().items(), key=lambda item: item[0].split(".")[0]):
        rows = []
        for key, field in keys:
            default = "" if field.is_required() else json.dumps(to_jsonable_python(field.default))
            choices = [c for c in getattr(field.annotation, "__args__", ()) if isinstance(c, str)]
            options = f" One of {', '.join(f'`{c}`' for c in choices)}." if choices else ""
            shown = f"`{default.strip(chr(34))}`" if default else "required"
            rows.append([f"`{key}`", shown, " ".join(f"{field.description}{options}".split())])
        yield from (f"## {section}\n", table(["Key", "Default", "Meaning"], rows))


def recipes() -> Iterator[str]:
    yield from ("# Recipes\n", NOTICE.format("glassloop/configs/recipes/"), RECIPE_USE)
    yield table(["Recipe", "What it does", "Hardware"], ([f"`{r}`", *describe(r)] for r in RECIPES))


def metrics() -> Iterator[str]:
    yield from ("# Metrics\n", NOTICE.format("glassloop/metrics/families/"), NOTATION)
    yield "## What to watch\n"
    watched = ([f"`{metric.name}`", metric.healthy] for metric in METRICS if metric.healthy)
    yield table(["Key", "Healthy range, and what to do outside it"], watched)
    for family in FAMILIES:
        title, _, about = str(family.__doc__).partition(": ")
        rows = (
            [
                f"`{metric.name}`",
                metric.reducer.__name__,
                metric.meaning,
                metric.split.value,
                ", ".join(f"`{alias}`" for alias in metric.aliases),
            ]
            for metric in family.METRICS
        )
        yield from (f"## {title}\n", f"{about[0].upper()}{about[1:]}\n")
        yield table(["Key", "Reducer", "Meaning", "Split by", "Aliases"], rows)
    yield from ("## Validation\n", VALIDATION)
    yield table(["Statistic", "Meaning"], ([f"`{k}`", t] for k, t in validation.STATISTICS.items()))
    yield "## Reducers\n"
    reducers = {metric.reducer.__name__: str(metric.reducer.__doc__) for metric in METRICS}
    yield table(["Reducer", "Meaning"], map(list, sorted(reducers.items())))


def rules() -> Iterator[str]:
    yield from ("# Rules\n", NOTICE.format("glassloop/metrics/diagnosis/rules/"))
    yield "A finding is a `warning` unless stated otherwise. See [Diagnosis](diagnosis.md).\n"
    rows = ([f"`{rule.name}`", " ".join(str(rule.judge.__doc__).split())] for rule in RULES)
    yield table(["Rule", "When it raises a finding"], rows)


def migrating() -> Iterator[str]:
    yield "# Coming from verl or TRL\n"
    yield from (NOTICE.format("glassloop/configs/counterparts.py"), MIGRATING)
    for title, counterparts in COUNTERPARTS.items():
        rows = (
            [*(", ".join(f"`{key}`" for key in cell.split()) for cell in keys), note]
            for *keys, note in counterparts
        )
        yield from (f"## {title}\n", table(["glassloop", "verl", "TRL", "Note"], rows))
    yield from ("## Defaults that differ\n", DEFAULTS)


if __name__ == "__main__":
    for page in (configuration, recipes, metrics, rules, migrating):
        Path(__file__).with_name(f"{page.__name__}.md").write_text("\n".join(page()))
