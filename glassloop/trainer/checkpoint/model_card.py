"""The README.md of a trained model, in the format of the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterable, Sequence

from glassloop import __version__
from glassloop.configs.schema import Config
from glassloop.metrics.progress import Result


def model_card(config: Config, results: Sequence[Result]) -> str:
    """It names files without their folders, since the card is meant to be published."""
    objective, rollout, model = config.objective, config.rollout, config.model
    methods = {
        "grpo": config.on_policy_fraction and config.trains_on_advantages,
        "distillation": objective.distill_weight,
        "sft": objective.sft_weight,
        "lora": model.lora_rank,
    }
    tags = [name for name, used in methods.items() if used]
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    if not os.path.exists(model.name):
        header["base_model"] = model.name
    specs = [spec for spec in (config.reward.name, *config.reward.by_source.values()) if spec]
    rewards = [name for spec in specs for name in ([spec] if isinstance(spec, str) else spec)]
    teachers = [own.model for own in config.teacher.each().values() if own.model]
    facts = {
        "Base model": _names([model.name]),
        "Started from the adapter": _names([model.adapter] if model.adapter else []),
        "Method": ", ".join(tags),
        "Data": _names(config.data.train),
        "Reward": _names(rewards),
        "Teacher": _names(teachers),
        "Steps": f"{config.train.steps}, of {rollout.prompts_per_step} prompts each",
        "Learning rate": f"{config.train.lr:g}",
        "Precision": model.dtype,
    }
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        f"tags: {json.dumps(['glassloop', *tags])}",
        "---",
        "",
        f"# {_names([model.name])}, fine-tuned with glassloop {__version__}",
        "",
        *(f"- {name}: {value}" for name, value in facts.items() if value),
    ]
    if results:
        lines += ["", f"These are the last step's weights. On {_names(config.data.eval)}:", ""]
        lines += [
            f"- {_code(r.key)}: first {r.first}, best {r.best}, last {r.last}" for r in results
        ]
    return "\n".join(lines) + "\n"


def _names(names: Iterable[str]) -> str:
    """A hub id stays whole, and a path keeps only its last part."""

    def short(name: str) -> str:
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+([:@][^/]*)?", name)
        is_local = any(map(os.path.exists, (name, re.split("[:@]", name)[0])))
        return name if is_hub_id and not is_local else name.rstrip("/").split("/")[-1]

    return ", ".join(dict.fromkeys(_code(short(name)) for name in names))


def _code(text: str) -> str:
    """A code span, in which no name can turn into markup."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
