"""Settings that are each valid but cannot hold together, or are likely a mistake."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from glassloop.credentials import secret_settings

if TYPE_CHECKING:
    from glassloop.configs.schema import Config


def conflicts(config: "Config") -> Iterator[str]:
    rollout = config.rollout
    if config.train.updates_per_step > rollout.prompts_per_step:
        yield (
            "Each update needs a whole group: lower train.updates_per_step "
            f"({config.train.updates_per_step}) to at most rollout.prompts_per_step "
            f"({rollout.prompts_per_step})."
        )
    if config.reward.overlong_buffer > rollout.response_limit():
        key = "max_episode_tokens" if rollout.has_turns else "max_new_tokens"
        yield (
            "The length penalty would start before the response does: lower "
            f"reward.overlong_buffer ({config.reward.overlong_buffer}) to at most "
            f"rollout.{key} ({rollout.response_limit()})."
        )
    if config.model.lora_targets and not (config.model.lora_rank or config.model.adapter):
        yield "model.lora_targets has no effect on full weights: set model.lora_rank, such as 16."
    if config.run.resume is True and config.run.dir is None:
        yield "run.resume=true needs the folder to go on in: set run.dir."
    if rollout.env and rollout.agent:
        yield "An agent runs its own loop, and takes no environment: set rollout.env=null."
    if rollout.env == "retry" and not config.has_reward:
        yield "rollout.env=retry needs a reward to tell wrong answers by: set reward.name."
    if rollout.spare_groups > rollout.prompts_per_step and not rollout.servers:
        yield (
            "A step must have room for all the groups that are due: lower rollout.spare_prompts "
            f"({rollout.spare_prompts}) to at most rollout.prompts_per_step "
            f"({rollout.prompts_per_step})."
        )
    if rollout.carry_over and config.objective.on_policy_fraction < 1 and not rollout.servers:
        yield (
            "Carried groups would go stale during off-policy steps: set rollout.carry_over=false "
            "or objective.on_policy_fraction=1."
        )
    if not rollout.sync_weights and (rollout.sleep or rollout.carry_over):
        yield "rollout.sleep and rollout.carry_over need the sync: set rollout.sync_weights=true."
    if config.train.compile and config.train.zero_stage == 3:
        yield "ZeRO 3's hooks cannot be compiled: set train.compile=false or train.zero_stage=2."
    if rollout.tensor_parallel > 1 and rollout.engine == "transformers":
        yield "Only vLLM can be spread over ranks: set rollout.engine=vllm or tensor_parallel=1."
    yield from _rollout_servers(config)
    yield from _distillation(config)
    for teacher in config.teacher.each().values():
        if teacher.url:
            yield from _server(config, teacher.url)
    for key in secret_settings(config.model_dump(exclude={"reward": {"name", "by_source"}})):
        yield (
            f"The config is saved and logged, so {key} may hold no key or login. Move it to the "
            "library's own environment variable, such as HF_TOKEN."
        )


def doubts(config: "Config") -> Iterator[str]:
    rollout, objective = config.rollout, config.objective
    if rollout.top_p < 1 or (rollout.top_k or 0) > 0:
        yield (
            "With rollout.top_p or top_k the engine samples from a narrower distribution than the "
            "trainer scores. The mismatch metrics will show that gap, and no importance weight "
            "can make up for the tokens that are never drawn."
        )
    if rollout.spare_groups and objective.importance == "none":
        yield (
            "With objective.importance=none, nothing corrects for the older weights that sampled "
            f"the tokens which rollout.{'servers give' if rollout.servers else 'carry_over keeps'}."
        )
    if rollout.agent and (config.data.prefill or not config.data.chat_template):
        key = "prefill" if config.data.prefill else "chat_template=false"
        yield f"data.{key} has no effect with rollout.agent, whose prompts are whole chat messages."
    if rollout.concurrency and not rollout.servers:
        yield "rollout.concurrency has no effect without rollout.servers."
    own_signal = objective.distill_weight or objective.advantage or objective.step_advantage
    if rollout.samples_per_prompt == 1 and config.on_policy_fraction and not own_signal:
        yield "A group of one has no advantage: raise rollout.samples_per_prompt to learn."


def _rollout_servers(config: "Config") -> Iterator[str]:
    rollout = config.rollout
    if not rollout.servers:
        if not rollout.max_staleness:
            yield (
                "rollout.max_staleness=0 is for rollout.servers: set it to at least 1. Without "
                "servers, a run is on-policy unless rollout.carry_over is set."
            )
        return
    for url in rollout.servers:
        yield from _url(url, "rollout.servers")
    urls = [url.rstrip("/").removesuffix("/v1") for url in rollout.servers]
    if len(set(urls)) < len(urls):
        yield f"rollout.servers lists {max(urls, key=urls.count)} twice. List each server once."
    if rollout.engine == "transformers":
        yield "Rollout servers run vLLM: set rollout.engine=auto, or remove rollout.servers."
    if rollout.tensor_parallel > 1 or rollout.engine_args:
        yield (
            "rollout.tensor_parallel and rollout.engine_args are for an engine in the training "
            "process. With rollout.servers, remove them, and start each server with its own, as in "
            "`glassloop serve MODEL --rollout --vllm='--tensor-parallel-size 2'`."
        )


def _url(url: str, key: str) -> Iterator[str]:
    if re.search("[@?#]", url):  # the address is not repeated: it may hold a key
        yield (
            f"The config is saved and logged, so {key} may hold no login or query. "
            "Put the server's key in the variable VLLM_API_KEY."
        )
    if not re.fullmatch(r"https?://\S+", url) or re.search(",https?:", url):
        example = "http://127.0.0.1:8000"
        example = example if key == "teacher.url" else f"[{example},http://127.0.0.1:8001]"
        yield f"{key} must start with http:// or https://, as in {example}."


def _distillation(config: "Config") -> Iterator[str]:
    objective, teacher = config.objective, config.teacher
    if teacher.self_distill and (teacher.model or teacher.url):
        yield "A run has one teacher: with teacher.self_distill, set teacher.model and url to null."
    if teacher.self_distill and teacher.by_source:
        yield "teacher.self_distill teaches every source, so remove teacher.by_source."
    if objective.distill_weight and not config.has_teacher:
        yield (
            "objective.distill_weight needs a teacher: set teacher.model, teacher.url or "
            "teacher.self_distill=true."
        )
    if objective.distill_estimator == "sampled" and (
        objective.beta != 1 or objective.on_policy_fraction != 1
    ):
        yield (
            "objective.distill_estimator=sampled estimates the reverse KL from the student's own "
            "samples: set objective.beta=1 and objective.on_policy_fraction=1."
        )
    if objective.top_k == 1 and not objective.top_k_tail and objective.distill_weight:
        yield (
            "Renormalised on one token, both sides are equal and nothing is learned: raise "
            "objective.top_k, or set objective.top_k_tail=true."
        )
    if objective.on_policy_fraction < 1 and not (objective.distill_weight or objective.sft_weight):
        yield (
            "Only distillation and SFT learn from completions that the student did not sample: "
            "set objective.distill_weight or objective.sft_weight, or on_policy_fraction=1."
        )
    teacher_writes = objective.off_policy_source == "teacher"
    if teacher_writes and objective.sft_weight and not objective.distill_weight:
        yield "SFT trains on the data's completions: set objective.off_policy_source=data."


def _server(config: "Config", url: str) -> Iterator[str]:
    objective = config.objective
    yield from _url(url, "teacher.url")
    local = "or use a local teacher: teacher.model with teacher.url=null."
    if objective.temperature != 1:
        yield f"A server scores only at temperature 1. Set objective.temperature=1, {local}"
    if objective.top_k_ids != "teacher":
        yield f"A server gives only its own top k. Set objective.top_k_ids=teacher, {local}"
    if objective.entropy_weighting:
        yield f"A server gives no entropy. Set objective.entropy_weighting=false, {local}"
    whole = objective.top_k is None and objective.distill_estimator == "distribution"
    if whole and objective.distill_weight:
        yield f"A server does not give the full vocabulary. Set objective.top_k=20, {local}"
