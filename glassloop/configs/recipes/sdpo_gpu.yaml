# Self-distillation (SDPO) of Qwen3-8B. Add data.train and reward.name.
# For eight 80 GB GPUs. Not yet run at this size.
# With reward.name=code, the teacher also sees why a program failed.
model:
  name: Qwen/Qwen3-8B
teacher: {self_distill: true, ema_rate: 0.05}
data:
  template_args: {enable_thinking: false}
objective:
  policy_weight: 0
  distill_weight: 1
  beta: 0.5
  top_k: 100
  top_k_ids: student
  top_k_tail: true
rollout: {prompts_per_step: 32, samples_per_prompt: 8, max_new_tokens: 2048, sleep: true, gpu_memory_utilization: 0.4}
train: {steps: 200, lr: 1e-5, warmup_steps: 10, zero_stage: 3, gradient_checkpointing: true, save_every: 50}
