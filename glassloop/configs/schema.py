"""Every setting, with its default and its meaning. docs/configuration.md is generated from it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from glassloop.configs.conflicts import conflicts


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
RewardSpec = Name | Annotated[dict[Name, float], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and {int, float} & {kind, *get_args(kind)}:
            raise ValueError("it should be a number")
        return value


class ModelConfig(Section):
    name: Name
    """A hub id or a folder that holds a causal language model and its tokenizer."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The [precision](precision.md) of sampling and of each pass. `auto` is bfloat16 on a GPU,
    float16 on one without it, and float32 on a CPU. Master weights are always float32."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    lora_rank: int = Field(0, ge=0)
    """Train [LoRA](models.md#lora) adapters of this rank. 0: the full weights."""
    lora_alpha: float = Field(32.0, gt=0)
    """An adapter's output is multiplied by this over the rank."""
    lora_targets: Names = []
    """The layers that get one, such as `[q_proj, v_proj]`. Unset: all linear ones but the head."""
    adapter: Name | None = None
    """A peft adapter of `model.name` [to go on from](models.md#going-on-from-an-adapter). Its own
    rank, alpha and targets apply."""
    # This is no setting. trainer/setup.py turns it on for checkpoints that need it to resume.
    _as_causal_lm: bool = False


class DataConfig(Section):
    train: Names = []
    """A file, a pattern, a folder, a hub id or a built-in task to train on, or a list of them."""
    eval: Names = []
    """The same, for validation. `null` turns validation off."""
    prompt_key: Name | None = None
    """The column that holds the prompt. Unset: found by name."""
    prompt_format: Name | None = None
    """A text with `{column}` fields that [makes the prompt](data.md#your-own-format) from a row."""
    prefill: bool = False
    """The model continues a prompt's final assistant message. `false`: that message is removed."""
    answer_key: Name | None = None
    """The column that holds the gold answer. Unset: found by name."""
    category_key: Name | None = None
    """The column or metadata field that holds the category. Unset: found by name."""
    completion_key: Name | None = None
    """The column that holds a completion to train on. Unset: `completion` or a final reply."""
    system: str | None = None
    """A system prompt for the rows that have none."""
    chat_template: bool = True
    """Put plain prompts in the model's chat template, if it has one. Messages always are."""
    template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Take the training rows in a new seeded order each epoch."""
    curriculum: Name | None = None
    """`path.py:callable`: [the chance that each row is used](extending.md#a-curriculum)."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are dropped, with a count. Unset: what the model's context has room for."""

    @field_validator("prompt_format", mode="before")
    @classmethod
    def _survived_yaml(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict):
            raise ValueError("""YAML read it as a mapping. Quote it twice, as in '"{question}"'""")
        if isinstance(value, str) and set(value) & set("\a\b\f\v"):
            raise ValueError(r"in double quotes, YAML needs each backslash twice, as in \\boxed")
        if value and info.data.get("prompt_key"):
            raise ValueError("data.prompt_key also chooses the prompt. Set one of them to null")
        return value


class RewardConfig(Section):
    name: RewardSpec | None = None
    """`math`, `choice`, `exact`, `code` or `path.py:callable`; or a mapping of these to weights."""
    by_source: dict[str, RewardSpec] = {}
    """A reward for each data source named here. The other sources use `reward.name`."""
    args: dict[str, Any] = {}
    """Keyword arguments for [your own rewards](own_rewards.md#arguments)."""
    timeout_s: float = Field(10.0, gt=0)
    """Seconds that grading one response may take before it is stopped."""
    memory_mb: int | None = Field(4096, ge=1)
    """MiB by which a reward's process may grow after loading, before it is stopped. `null`: any."""
    workers: int | None = Field(None, ge=1)
    """Reward processes per rank. Unset: this rank's share of the cores, at most 8; and one for
    the rewards that take whole groups."""
    concurrency: int = Field(256, ge=1)
    """Calls of async rewards that each rank has open at one time."""
    correct_from: Name | None = None
    """The part of a [mix](own_rewards.md#a-mix) that decides `correct`. Unset: the heaviest."""
    correct_threshold: float | None = None
    """The lowest score that is correct, before any penalty. Unset: 0.5. If it is set and
    `reward.correct_from` is not, it applies to a mix's sum."""
    failure_reward: float | None = None
    """The reward when grading raises or times out. Unset: the sample gets no advantage."""
    max_unreadable_answers: int = Field(0, ge=0)
    """Rows whose gold answer a built-in reward cannot use, before start-up refuses the data."""
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's length penalty grows over this many tokens before the limit. 0: no penalty."""
    overlong_penalty: float = Field(1.0, ge=0)
    """The size of that penalty at the limit."""


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vLLM when a build for this device is installed."""
    servers: Names = []
    """URLs of [rollout servers](servers.md), which sample while the trainer trains. Unset: each
    rank samples on its own device, between updates."""
    prompts_per_step: int = Field(8, ge=1)
    """Groups in a step, over all ranks."""
    samples_per_prompt: int = Field(8, ge=1)
    """Responses in a group."""
    max_new_tokens: int = Field(256, ge=1)
    """The longest response, in each turn."""
    # vLLM's range. It silently raises a lower one, which the trainer would not follow.
    temperature: float = Field(1.0, ge=0.01, le=2)
    """Used for sampling and for the trainer's log-probs alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(None, ge=-1)
    """Sample from this many of the likeliest tokens. Unset, 0 or -1: from all."""
    stop: Names = []
    """Texts that end a response. They stay in it and are trained on."""
    env: Name | None = None
    """`calculator`, `python`, `retry` or `path.py:callable`. Unset: one turn."""
    agent: Name | None = None
    """`path.py:callable`: [an agent](agents.md) that plays each episode through a chat endpoint."""
    max_turns: int = Field(4, ge=1)
    """The model's turns in an episode, with an environment or an agent."""
    max_episode_tokens: int | None = Field(None, ge=1)
    """Tokens after the prompt, replies included. Unset: `max_turns` x (`max_new_tokens` + 512)."""
    env_timeout_s: float = Field(60.0, gt=0)
    """Seconds that one call to your own environment may take before its episode is ended, or that
    an agent may take between its requests."""
    max_concurrent_episodes: int | None = Field(None, ge=1)
    """Episodes that a rank plays at one time, while the others wait. Unset: 512 with an environment
    or an agent, since each may take a thread, and otherwise 8,192."""
    max_refills: int = Field(0, ge=0)
    """Extra rounds of sampling that replace groups whose scores are all equal (DAPO)."""
    carry_over: bool = False
    """Start spare groups, train once enough have ended, and go on with the rest afterwards."""
    spare_prompts: int | None = Field(None, ge=1)
    """Those spare groups. Unset: a quarter of `prompts_per_step`, rounded up. With servers it is
    an upper bound, and unset it is `max_staleness` x `prompts_per_step`."""
    max_staleness: int = Field(4, ge=0)
    """The most steps by which a token's weights may lag the trainer's, with `carry_over` or
    `servers`. A step waits for a group that would be older. With servers, 0 is on-policy."""
    concurrency: int | None = Field(None, ge=1)
    """Requests that the servers together work on at one time. Unset: the samples of one step."""
    server_timeout_s: float = Field(120.0, gt=0)
    """Seconds that a server may hang, before the run goes on without it."""
    loop_tokens: int | None = Field(None, ge=8)
    """After each so many tokens, end a response if they repeat one pattern four times or more."""
    sync_weights: bool = True
    """`false` leaves the engine with its first weights, to show what that fault looks like."""
    tensor_parallel: int = Field(1, ge=1)
    """Ranks that share one vLLM engine, each with a part of its weights."""
    sleep: bool = False
    """Free vLLM's weights and cache while the trainer works."""
    gpu_memory_utilization: float = Field(0.3, gt=0, le=1)
    """vLLM's share of each GPU's memory."""
    engine_args: dict[str, Any] = {}
    """Further arguments for `vllm.LLM`."""

    @property
    def spare_groups(self) -> int:
        if self.servers:
            room = self.max_staleness * self.prompts_per_step
            return min(self.spare_prompts or room, room)
        return self.spare_prompts or -(-self.prompts_per_step // 4) if self.carry_over else 0

    @property
    def has_turns(self) -> bool:
        return bool(self.env or self.agent)

    @property
    def episode_limit(self) -> int:
        return self.max_concurrent_episodes or (512 if self.has_turns else 8192)

    def response_limit(self, per_turn: int | None = None) -> int:
        """The most tokens that can follow a prompt."""
        per_turn = per_turn or self.max_new_tokens
        if not self.has_turns:
            return per_turn
        return self.max_episode_tokens or self.max_turns * (per_turn + 512)


class SandboxConfig(Section):
    timeout_s: float = Field(5.0, gt=0)
    """Seconds that model-written code may run: one tool call, or all the tests of one response."""
    memory_mb: int = Field(1024, ge=64)
    """MiB of memory for that code."""
    output_kb: int = Field(64, ge=1)
    """KiB of output, beyond which it is stopped."""
    allow_unisolated: bool = False
    """Where bubblewrap does not work, run that code anyway, with your files and network."""


class ObjectiveConfig(Section):
    policy_weight: float = Field(1.0, ge=0)
    """The weight of the clipped policy loss."""
    distill_weight: float = Field(0.0, ge=0)
    """The weight of the divergence from the teacher. 0: a teacher only watches."""
    sft_weight: float = Field(0.0, ge=0)
    """The weight of the [cross-entropy on the data's completions](methods.md#sft)."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of the KL to the starting model. 0: no reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How that KL is estimated from the sampled tokens."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    normalize_advantages: bool = True
    """Divide advantages by the group's standard deviation. Dr. GRPO does not."""
    advantage: Name | None = None
    """`path.py:callable`: [your own estimator](extending.md#advantages), in place of GRPO's."""
    step_advantage: Name | None = None
    """`path.py:callable`: an estimator that [sees the whole step](extending.md#a-whole-step),
    and may give each token its own advantage."""
    policy_loss: Name | None = None
    """`path.py:callable`: [your own loss](extending.md#a-policy-loss), in place of the clipped."""
    aggregation: Literal["token_mean", "sequence_mean", "fixed_length"] = "token_mean"
    """Average over tokens, over sequences, or over samples x the longest allowed response."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's probability ratio, or their geometric mean in a sequence (GSPO)."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below 1 minus this."""
    clip_high: float | None = Field(None, ge=0)
    """The ratio is clipped above 1 plus this. Unset: `objective.clip_low`."""
    dual_clip: float | None = Field(3.0, gt=1)
    """A cap on the ratio where the advantage is negative. `null`: none."""
    importance: Literal["none", "token", "sequence"] = "token"
    """Weight the policy loss by trainer over engine probability, per token or per sequence."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """Cap that weight at `importance_max`, or zero it outside the two bounds."""
    importance_max: float = Field(2.0, ge=1)
    """The weight's upper bound."""
    importance_min: float | None = Field(None, ge=0, le=1)
    """The weight's lower bound when masking. Unset: 1 / `importance_max`."""
    mask_truncated: bool = False
    """Leave responses that hit the length limit, or loop, out of the loss and its denominator."""
    beta: float = Field(0.5, ge=0, le=1)
    """The generalised JSD's mix: 0 is KL(teacher, student), and 1 the reverse."""
    temperature: float = Field(1.0, gt=0)
    """The temperature of both sides in the divergence and the gaps."""
    top_k: int | None = Field(None, ge=1)
    """Take the divergence over this many tokens. Unset: the full vocabulary."""
    top_k_ids: Literal["teacher", "student"] = "teacher"
    """Whose likeliest tokens those are. A served teacher knows only its own."""
    top_k_tail: bool = False
    """Put all other tokens in one more bucket. `false`: renormalise on the k."""
    distill_estimator: Literal["distribution", "sampled"] = "distribution"
    """`sampled` estimates the reverse KL from the sampled token alone, and needs `beta=1`."""
    entropy_weighting: bool = False
    """Weight each token's divergence by exp(-teacher entropy). It costs a further teacher pass."""
    on_policy_fraction: float = Field(1.0, ge=0, le=1)
    """The share of the steps that train on the student's own samples."""
    off_policy_source: Literal["auto", "data", "teacher"] = "auto"
    """Who writes the other steps' completions. `auto` is the data, if it has any."""

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return 1 - self.clip_low, 1 + (self.clip_low if self.clip_high is None else self.clip_high)

    @property
    def importance_bounds(self) -> tuple[float, float]:
        low = 1 / self.importance_max if self.importance_min is None else self.importance_min
        return low, self.importance_max


class TeacherConfig(Section):
    model: Name | None = None
    """A hub id or a folder: a frozen local teacher. With `teacher.url`, the model to ask for."""
    url: Name | None = None
    """A vLLM server, such as `http://127.0.0.1:8000`. Its key is read from `VLLM_API_KEY`."""
    by_source: dict[str, Name] = {}
    """A teacher for each source: a local model's name, or a server's URL. Other sources take
    `teacher.model` or `teacher.url`."""
    self_distill: bool = False
    """The teacher is a moving average of the student, and sees a hint (SDPO)."""
    offload: bool = False
    """Keep a local teacher's weights in host memory between uses."""
    batch_size: int = Field(4, ge=1)
    """Samples in one request to the server."""
    concurrency: int = Field(8, ge=1)
    """Requests that each rank has open at one time."""
    timeout_s: float = Field(120.0, gt=0)
    """Seconds to wait for the server's answer to one request."""
    retry_for_s: float = Field(180.0, ge=0)
    """Seconds for which a failed request is tried again, before the run saves and ends."""
    ema_rate: float = Field(0.05, ge=0, le=1)
    """The share of the student that the moving average takes on after each step."""
    feedback: Literal["without_solution", "always", "never"] = "without_solution"
    """When the hint holds the reward's feedback."""
    solution_label: str = "Correct solution:"
    """The line before a sibling's answer in the hint."""
    feedback_label: str = "Feedback on an earlier attempt:"
    """The line before the feedback."""
    instruction: str = "Now answer the question."
    """The hint's last line."""
    max_prompt_tokens: int = Field(10240, ge=1)
    """A hint is shortened until the teacher's prompt has at most this many tokens."""

    @property
    def can_write(self) -> bool:
        """Whether the teacher can write responses, which a moving average cannot."""
        return not self.self_distill

    def each(self) -> "dict[str | None, TeacherConfig]":
        """The settings of each teacher alone, by source. The key None is the default teacher."""
        alone = self.model_copy(update={"by_source": {}})
        found: dict[str | None, TeacherConfig] = {None: alone} if self.kind else {}
        for source, name in self.by_source.items():
            model, url = (None, name) if "://" in name else (name, None)
            found[source] = alone.model_copy(update={"model": model, "url": url})
        return found

    @property
    def kind(self) -> Literal["self", "served", "local"] | None:
        if self.self_distill:
            return "self"
        return "served" if self.url else "local" if self.model else None


class TrainConfig(Section):
    steps: int = Field(100, ge=1)
    """The number of rollouts to train on."""
    epochs: float | None = Field(None, gt=0)
    """In place of `train.steps`: as many steps as take each row so many times, rounded up."""
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    """AdamW's two decay rates."""
    eps: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay, on matrices alone."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly to its peak over this many steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The share of the peak that it falls towards."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The gradient's global norm is clipped to this. 0: no clipping."""
    updates_per_step: int = Field(1, ge=1)
    """Optimizer steps per rollout, each on its own share of the groups."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """Tokens in one forward pass. It changes speed and memory, never the gradient."""
    head_chunk_tokens: int = Field(512, ge=1)
    """Positions whose logits exist at one time."""
    fast_path: bool = True
    """Share prompts and chunk the head, if the model passes the start-up check."""
    compile: bool | None = None
    """Compile the layers and the head's arithmetic. Unset: on a GPU, at ZeRO 1 and 2."""
    zero_stage: int = Field(2, ge=1, le=3)
    """ZeRO shards the optimizer (1), the gradients too (2), or the weights too (3)."""
    gradient_checkpointing: bool | None = None
    """Compute activations twice to save memory. Unset: on a CPU, those beyond 1,280 tokens'."""
    offload_optimizer: bool = False
    """Keep the optimizer's state and the master weights in host memory."""
    deepspeed: dict[str, Any] = {}
    """Overrides, merged into the DeepSpeed config."""
    save_every: int = Field(0, ge=0)
    """Steps between checkpoints; the last step gets one too. 0: none by steps."""
    save_every_minutes: float = Field(30.0, ge=0)
    """After so long without a checkpoint, save [a temporary one](resuming.md#checkpoints), which
    the next replaces. 0: never."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Once a checkpoint is safe, remove all but so many of the newest. Unset: keep all."""
    keep_best: Name | None = None
    """The validation metric whose [best checkpoint](resuming.md#the-best-checkpoint) is kept."""
    max_nonfinite_steps: int = Field(3, ge=1)
    """After so many steps in a row whose gradient is not finite, the run saves and ends."""
    eval_every: int = Field(0, ge=0)
    """Steps between validations. 0: only before the first step and after the last."""
    profile_steps: Annotated[list[Annotated[int, Field(ge=1)]], BeforeValidator(_listed)] = []
    """Steps for which each rank writes a torch profiler trace to `profiles/`."""


class EvalConfig(Section):
    samples_per_prompt: int = Field(1, ge=1)
    """Responses to each validation prompt."""
    temperature: float | None = Field(None, ge=0, le=2)
    """0 is greedy. Unset: greedy for one sample, `rollout.temperature` for several."""
    top_p: float = Field(1.0, gt=0, le=1)
    """As `rollout.top_p`."""
    max_new_tokens: int | None = Field(None, ge=1)
    """Unset: `rollout.max_new_tokens`."""
    max_prompts: int | None = Field(None, ge=1)
    """Use only the first so many rows of each source. Files that share one each give some."""


class MetricsConfig(Section):
    aliases: bool = True
    """Log a value under each of its names, so that verl's and slime's dashboards work."""
    max_categories: int = Field(20, ge=1)
    """The most frequent categories get splits of their own. The rest go under `other`."""
    max_validation_splits: int = Field(300, ge=1)
    """The [most sources and categories of a source](monitoring.md#many-sources) with own keys."""
    overlap_k: int | None = Field(None, ge=1)
    """The k of `gkd/topk_overlap`. Unset: `objective.top_k` when that is set, else 20."""
    repetition_window: int = Field(10000, ge=1)
    """A response repeats itself if its last so many characters compress more than tenfold."""
    update_kl_samples: int | None = Field(None, ge=0)
    """Samples scored again after a step, for `update_kl`. Unset: 1 in 64, at least 1. 0: none."""
    reference_kl: bool = False
    """Load the starting model and log the KL to it, even with `objective.kl_coef=0`."""
    custom: Names = []
    """[Your own metrics](extending.md#a-metric), each as `path.py:callable`."""
    rules: Names = []
    """[Your own diagnosis rules](extending.md#a-rule), likewise."""
    report: bool = True
    """Keep `report.html` in the run's folder up to date."""
    table_every: int = Field(10, ge=0)
    """Steps between wandb tables of all trajectories, from the first step on. 0: no tables."""
    print_every: int = Field(0, ge=0)
    """Steps between printouts of all trajectories on the console. 0: none."""
    tensorboard: bool = False
    """Also write to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""


class RunConfig(Section):
    dir: Name | None = None
    """The run's folder. Unset: a new one under `runs/`."""
    name: Name | None = None
    """The run's name in wandb. Unset: the folder's name."""
    project: Name = "glassloop"
    """The wandb project."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of the data and every sample."""
    resume: bool | Name = False
    """`true` goes on from the newest whole checkpoint in `run.dir`; a path, from that one."""
    stop_on_critical: bool = False
    """Save a checkpoint and exit with status 2 on a critical [finding](diagnosis.md)."""
    wandb: Annotated[
        Literal["auto", "online", "offline", "off"],
        BeforeValidator(lambda value: "off" if value is False else value),  # YAML 1.1 writes this
    ] = "auto"
    """`auto` is online when a wandb key is set, else offline."""


class Config(Section):
    """A whole run."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    sandbox: SandboxConfig = SandboxConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    teacher: TeacherConfig = TeacherConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    metrics: MetricsConfig = MetricsConfig()
    run: RunConfig = RunConfig()

    @property
    def overlap_k(self) -> int:
        return self.metrics.overlap_k or self.objective.top_k or 20

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher.each())

    @property
    def needs_reference(self) -> bool:
        return bool(self.objective.kl_coef or self.metrics.reference_kl)

    @property
    def has_reward(self) -> bool:
        return bool(self.reward.name or self.reward.by_source)

    @property
    def trains_on_advantages(self) -> bool:
        scored = self.has_reward or self.rollout.has_turns or self.objective.step_advantage
        return bool(self.objective.policy_weight and scored)

    @property
    def on_policy_fraction(self) -> float:
        """`objective.on_policy_fraction`, or 0 if SFT is the only term that has work to do."""
        objective = self.objective
        uses_samples = objective.distill_weight or self.trains_on_advantages
        return objective.on_policy_fraction if uses_samples or not objective.sft_weight else 0.0

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        for conflict in conflicts(self):
            raise ValueError(conflict)
        return self
