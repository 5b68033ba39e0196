# On-policy distillation: Qwen3-8B teaches Qwen3-1.7B. Add data.train.
# For one 80 GB GPU. Not yet run at this size.
model:
  name: Qwen/Qwen3-1.7B
teacher:
  model: Qwen/Qwen3-8B
data:
  template_args: {enable_thinking: false}
objective: {policy_weight: 0, distill_weight: 1, beta: 1}
rollout: {prompts_per_step: 64, samples_per_prompt: 4, max_new_tokens: 1024, sleep: true}
eval: {temperature: 1}
train:
  steps: 200
  lr: 1e-5
  micro_batch_tokens: 8192
  head_chunk_tokens: 1024
  gradient_checkpointing: true
  save_every: 50
