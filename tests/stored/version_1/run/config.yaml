format_version: 1
model:
  name: start
  dtype: float32
  trust_remote_code: false
data:
  train:
  - ./rows.jsonl
  eval:
  - ./held.jsonl
  prompt_key: null
  answer_key: null
  category_key: null
  completion_key: null
  system: null
  chat_template: true
  template_args: {}
  shuffle: true
  max_prompt_tokens: null
reward:
  name: ./reward.py:vowels
  by_source: {}
  timeout_s: 10.0
  memory_mb: 4096
  workers: 1
  correct_threshold: 0.5
  failure_reward: null
  overlong_buffer: 0
  overlong_penalty: 1.0
rollout:
  engine: transformers
  prompts_per_step: 2
  samples_per_prompt: 3
  max_new_tokens: 24
  temperature: 1.3
  top_p: 1.0
  top_k: null
  stop:
  - a
  - e
  - i
  env: null
  max_turns: 4
  max_episode_tokens: null
  env_timeout_s: 60.0
  max_refills: 0
  carry_over: true
  spare_prompts: null
  max_staleness: 4
  loop_tokens: null
  sync_weights: true
  tensor_parallel: 1
  sleep: false
  gpu_memory_utilization: 0.3
  engine_args: {}
sandbox:
  timeout_s: 5.0
  memory_mb: 1024
  output_kb: 64
  allow_unisolated: false
objective:
  policy_weight: 1.0
  distill_weight: 0.5
  kl_coef: 0.0
  kl_estimator: k3
  entropy_coef: 0.0
  normalize_advantages: true
  aggregation: token_mean
  ratio: token
  clip_low: 0.2
  clip_high: null
  dual_clip: 3.0
  importance: token
  importance_mode: truncate
  importance_max: 2.0
  importance_min: null
  mask_truncated: false
  beta: 0.5
  temperature: 1.0
  top_k: null
  top_k_ids: teacher
  top_k_tail: false
  distill_estimator: distribution
  entropy_weighting: false
  on_policy_fraction: 1.0
  off_policy_source: auto
teacher:
  model: null
  url: null
  self_distill: true
  offload: false
  batch_size: 4
  concurrency: 8
  timeout_s: 120.0
  retry_for_s: 180.0
  ema_rate: 0.05
  feedback: without_solution
  solution_label: 'Correct solution:'
  feedback_label: 'Feedback on an earlier attempt:'
  instruction: Now answer the question.
  max_prompt_tokens: 10240
train:
  steps: 3
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  warmup_steps: 0
  schedule: constant
  min_lr_ratio: 0.0
  max_grad_norm: 1.0
  updates_per_step: 1
  micro_batch_tokens: 4096
  head_chunk_tokens: 512
  fast_path: true
  compile: null
  zero_stage: 2
  gradient_checkpointing: null
  offload_optimizer: false
  deepspeed: {}
  save_every: 2
  keep_checkpoints: null
  max_nonfinite_steps: 3
  eval_every: 0
  profile_steps: []
eval:
  samples_per_prompt: 1
  temperature: null
  top_p: 1.0
  max_new_tokens: null
  max_prompts: null
metrics:
  aliases: true
  max_categories: 20
  overlap_k: null
  repetition_window: 10000
  update_kl_samples: null
  reference_kl: false
  report: false
  table_every: 10
  print_every: 0
  tensorboard: false
run:
  dir: null
  name: null
  project: glassloop
  seed: 0
  resume: false
  stop_on_critical: false
  wandb: 'off'
