"""verl's and TRL's names for our settings, for the unknown-key error and docs/migrating.md."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from glassloop.errors import did_you_mean


class Counterpart(NamedTuple):
    """The first three fields each hold any number of keys, with spaces between them."""

    ours: str
    verl: str  # without the prefix `actor_rollout_ref.`
    trl: str
    note: str = ""


# fmt: off
COUNTERPARTS = {
    "Model, data and rewards": [
        Counterpart("model.name", "model.path", "model model_name_or_path"),
        Counterpart("model.dtype", "actor.fsdp_config.dtype", "bf16 fp16"),
        Counterpart("model.lora_rank", "model.lora_rank", "lora_r use_peft peft_config"),
        Counterpart("model.lora_alpha", "model.lora_alpha", "lora_alpha"),
        Counterpart("model.lora_targets", "model.target_modules", "lora_target_modules"),
        Counterpart("model.adapter", "model.lora_adapter_path", ""),
        Counterpart("data.train", "data.train_files", "train_dataset dataset_name"),
        Counterpart("data.eval", "data.val_files", "eval_dataset"),
        Counterpart("data.shuffle", "data.shuffle", "shuffle_dataset"),
        Counterpart("data.max_prompt_tokens", "data.max_prompt_length data.filter_overlong_prompts",
                    "", "Longer prompts are dropped, never truncated."),
        Counterpart("data.template_args", "data.apply_chat_template_kwargs",
                    "chat_template_kwargs"),
        Counterpart("reward.name",
                    "reward.custom_reward_function.path reward.custom_reward_function.name",
                    "reward_funcs reward_weights",
                    "Write `path.py:function`, or a mapping of several to their weights."),
        Counterpart("reward.args", "reward.custom_reward_function.reward_kwargs", ""),
        Counterpart("reward.by_source", "data.reward_fn_key", "",
                    "It names a reward for each data source."),
        Counterpart("reward.workers", "reward.num_workers", "", "It counts for each rank."),
        Counterpart("reward.overlong_buffer", "reward.reward_kwargs.overlong_buffer_cfg.len", ""),
        Counterpart("reward.overlong_penalty",
                    "reward.reward_kwargs.overlong_buffer_cfg.penalty_factor", ""),
    ],
    "Sampling": [
        Counterpart("rollout.engine", "rollout.name", "use_vllm",
                    "Write `vllm` or `transformers`."),
        Counterpart("rollout.servers", "", "vllm_server_base_url",
                    "Start each with `glassloop serve MODEL --rollout`."),
        Counterpart("rollout.prompts_per_step", "data.train_batch_size", "generation_batch_size",
                    "It counts prompts: TRL's `generation_batch_size` / `num_generations`."),
        Counterpart("rollout.samples_per_prompt", "rollout.n", "num_generations"),
        Counterpart("rollout.max_new_tokens", "data.max_response_length", "max_completion_length"),
        Counterpart("rollout.temperature", "rollout.temperature", "temperature"),
        Counterpart("rollout.top_p", "rollout.top_p", "top_p"),
        Counterpart("rollout.top_k", "rollout.top_k", "top_k"),
        Counterpart("rollout.max_refills", "algorithm.filter_groups", "",
                    "It limits the extra rounds of dynamic sampling."),
        Counterpart("rollout.gpu_memory_utilization", "rollout.gpu_memory_utilization",
                    "vllm_gpu_memory_utilization"),
        Counterpart("rollout.tensor_parallel", "rollout.tensor_model_parallel_size",
                    "vllm_tensor_parallel_size"),
        Counterpart("rollout.sleep", "rollout.free_cache_engine", "vllm_enable_sleep_mode"),
        Counterpart("rollout.engine_args", "rollout.engine_kwargs.vllm", ""),
        Counterpart("rollout.env",
                    "rollout.multi_turn.tool_config_path rollout.multi_turn.function_tool_path",
                    "tools environment_factory"),
        Counterpart("rollout.max_turns", "rollout.multi_turn.max_assistant_turns",
                    "max_tool_calling_iterations", "It counts the final answer's turn too."),
        Counterpart("rollout.max_concurrent_episodes", "", "max_concurrent_rollouts",
                    "It counts for each rank. TRL has it in `AsyncGRPOConfig`."),
        Counterpart("eval.samples_per_prompt", "rollout.val_kwargs.n", "num_generations_eval"),
        Counterpart("eval.temperature", "rollout.val_kwargs.temperature", ""),
        Counterpart("eval.top_p", "rollout.val_kwargs.top_p", ""),
    ],
    "The objective": [
        Counterpart("objective.clip_low", "actor.clip_ratio actor.clip_ratio_low", "epsilon"),
        Counterpart("objective.clip_high", "actor.clip_ratio_high", "epsilon_high"),
        Counterpart("objective.dual_clip", "actor.clip_ratio_c", "delta"),
        Counterpart("objective.aggregation", "actor.loss_agg_mode", "loss_type",
                    "Write `token_mean` for `token-mean` or `dapo`, `sequence_mean` for "
                    "`seq-mean-token-mean` or `grpo`, and `fixed_length` for "
                    "`seq-mean-token-sum-norm` or `dr_grpo`."),
        Counterpart("objective.ratio", "actor.policy_loss.loss_mode", "importance_sampling_level",
                    "Write `sequence` for GSPO. Other losses go in `objective.policy_loss`."),
        Counterpart("objective.advantage", "algorithm.adv_estimator", "",
                    "Leave it unset for GRPO's."),
        Counterpart("objective.normalize_advantages", "algorithm.norm_adv_by_std_in_grpo",
                    "scale_rewards"),
        Counterpart("objective.kl_coef", "actor.kl_loss_coef actor.use_kl_loss", "beta",
                    "0 turns the KL term off."),
        Counterpart("objective.kl_estimator", "actor.kl_loss_type", "",
                    "Write `k3` for `low_var_kl`. TRL always uses k3."),
        Counterpart("objective.entropy_coef", "actor.entropy_coeff", "entropy_coef"),
        Counterpart("objective.mask_truncated", "", "mask_truncated_completions"),
        Counterpart("objective.importance objective.importance_mode",
                    "algorithm.rollout_correction.rollout_is",
                    "vllm_importance_sampling_correction vllm_importance_sampling_mode"),
        Counterpart("objective.importance_max", "algorithm.rollout_correction.rollout_is_threshold",
                    "vllm_importance_sampling_clip_max"),
        Counterpart("objective.importance_min", "", "vllm_importance_sampling_clip_min",
                    "It applies only when masking."),
    ],
    "Distillation": [
        Counterpart("teacher.model", "distillation.teacher_models.teacher_model.model_path",
                    "teacher_model_name_or_path"),
        Counterpart("teacher.by_source",
                    "distillation.teacher_key distillation.teacher_models.teacher_model.key", ""),
        Counterpart("objective.distill_weight",
                    "distillation.enabled distillation.distillation_loss.distillation_loss_coef",
                    ""),
        Counterpart("objective.policy_weight", "distillation.distillation_loss.use_task_rewards",
                    "", "0 trains on the teacher alone."),
        Counterpart("objective.beta", "distillation.distillation_loss.loss_mode", "beta",
                    "This is distillation's `beta`. Write 0 for verl's `forward_kl_topk`, and 1 "
                    "with `objective.distill_estimator=sampled` for its estimates of the reverse "
                    "KL."),
        Counterpart("objective.top_k", "distillation.distillation_loss.topk", ""),
        Counterpart("objective.on_policy_fraction", "", "lmbda",
                    "TRL has it in `trl.experimental.gkd`."),
    ],
    "Training": [
        Counterpart("train.steps", "trainer.total_training_steps", "max_steps",
                    "It counts rollouts, where TRL counts updates. So do the other keys in steps."),
        Counterpart("train.epochs", "trainer.total_epochs", "num_train_epochs"),
        Counterpart("train.updates_per_step", "actor.ppo_mini_batch_size",
                    "steps_per_generation gradient_accumulation_steps",
                    "It is verl's `train_batch_size` / `ppo_mini_batch_size`, or TRL's "
                    "`steps_per_generation` / `gradient_accumulation_steps`."),
        Counterpart("train.micro_batch_tokens",
                    "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu "
                    "actor.use_dynamic_bsz",
                    "per_device_train_batch_size", "It always counts tokens, not samples."),
        Counterpart("train.lr", "actor.optim.lr", "learning_rate"),
        Counterpart("train.warmup_steps", "actor.optim.lr_warmup_steps", "warmup_steps"),
        Counterpart("train.schedule", "actor.optim.lr_scheduler_type", "lr_scheduler_type"),
        Counterpart("train.betas", "actor.optim.betas", "adam_beta1 adam_beta2"),
        Counterpart("train.weight_decay", "actor.optim.weight_decay", "weight_decay"),
        Counterpart("train.max_grad_norm", "actor.optim.clip_grad", "max_grad_norm"),
        Counterpart("train.gradient_checkpointing", "model.enable_gradient_checkpointing",
                    "gradient_checkpointing"),
        Counterpart("train.zero_stage", "actor.strategy", "deepspeed fsdp",
                    "Sharding is always by DeepSpeed's ZeRO."),
        Counterpart("train.offload_optimizer", "actor.fsdp_config.optimizer_offload", ""),
        Counterpart("train.save_every", "trainer.save_freq", "save_steps"),
        Counterpart("train.eval_every", "trainer.test_freq", "eval_steps"),
        Counterpart("train.keep_checkpoints", "trainer.max_actor_ckpt_to_keep", "save_total_limit"),
        Counterpart("train.keep_best", "", "metric_for_best_model load_best_model_at_end",
                    "The best checkpoint is kept, and `model/` still holds the last weights."),
        Counterpart("run.dir", "trainer.default_local_dir", "output_dir"),
        Counterpart("run.resume", "trainer.resume_mode trainer.resume_from_path",
                    "resume_from_checkpoint"),
        Counterpart("run.seed", "data.seed", "seed"),
        Counterpart("run.project", "trainer.project_name", ""),
        Counterpart("run.name", "trainer.experiment_name", "run_name"),
        Counterpart("run.wandb metrics.tensorboard", "trainer.logger", "report_to"),
    ],
    "Without a counterpart": [
        Counterpart("", "trainer.n_gpus_per_node trainer.nnodes", "",
                    "Start one process for each GPU with `torchrun`."),
        Counterpart("", "trainer.val_only", "", "Run `glassloop eval`."),
        Counterpart("", "", "config", "Name the YAML file first: `glassloop train FILE`."),
        Counterpart("", "critic trainer.critic_warmup", "", "There is no critic."),
        Counterpart("", "algorithm.use_kl_in_reward algorithm.kl_ctrl", "",
                    "The KL term is in the loss, with the weight `objective.kl_coef`."),
        Counterpart("", "actor.ppo_epochs", "num_iterations", "Each rollout is trained on once."),
        Counterpart("", "actor.ulysses_sequence_parallel_size", "",
                    "There is no sequence parallelism."),
        Counterpart("", "data.image_key data.video_key", "", "Prompts are text alone."),
    ],
}
# fmt: on
# Keys that older scripts for verl still hold, and the keys that verl reads now.
RENAMED = {
    "custom_reward_function.path": "reward.custom_reward_function.path",
    "custom_reward_function.name": "reward.custom_reward_function.name",
    "actor.grad_clip": "actor.optim.clip_grad",
}
VERL_SECTIONS = ("actor_rollout_ref", "algorithm", "distillation", "reward_model", "trainer")


def explain_foreign(key: str, value: Any, known: Collection[str]) -> list[str]:
    """A line for each of verl's or TRL's settings in an unknown key, which may be a section."""
    answers = dict(_walk(key, value))
    lines = [f"Unknown key {name}. {answer}" for name, answer in answers.items() if answer]
    others = [name for name, answer in answers.items() if not answer]
    if others and (lines or key in VERL_SECTIONS):
        more = f", and {len(others) - 1} more under {key}" if others[1:] else ""
        hint = did_you_mean(others[0], known, 0.85)
        hint = hint or " docs/migrating.md lists verl's settings that have a counterpart."
        lines.append(f"Unknown key {others[0]}{more}.{hint}")
    return lines


def _walk(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each setting's dotted key and its answer, which is empty if the table has none."""
    answer = " ".join(_answers(key))
    if answer or not (value and isinstance(value, dict)):
        yield key, answer
    else:
        for name, inner in value.items():
            yield from _walk(f"{key}.{name}", inner)


def _answers(key: str) -> Iterator[str]:
    verl = key.removeprefix("actor_rollout_ref.")
    verl = RENAMED.get(verl, verl)
    # TRL's keys have no section, but users put them in ours, as in train.learning_rate. A single
    # word there, as in train.beta, is more likely a slip for one of our own keys.
    section, _, name = key.partition(".")
    trl = (name if "_" in name and section not in VERL_SECTIONS else key).replace("-", "_")
    for row in (row for rows in COUNTERPARTS.values() for row in rows):
        library = "verl" if verl in row.verl.split() else "TRL" if trl in row.trl.split() else None
        if library:
            ours = f"use {' and '.join(row.ours.split())}" if row.ours else "remove it"
            yield f"It comes from {library}: {ours}. {row.note}".strip()
