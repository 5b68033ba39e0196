# GRPO on GSM8K, with Qwen3-1.7B.
# For one 80 GB GPU. Not yet run at this size.
model: {name: Qwen/Qwen3-1.7B}
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
  system: Reason step by step, and put the final answer in \boxed{}.
  template_args: {enable_thinking: false}  # thinking would need many times the tokens
reward: {name: math}
rollout: {prompts_per_step: 64, samples_per_prompt: 8, max_new_tokens: 1024}
train:
  steps: 200
  lr: 1e-6
  micro_batch_tokens: 8192
  head_chunk_tokens: 2048  # each chunk reads the whole head, so a large card takes large chunks
  gradient_checkpointing: true
  eval_every: 20
  save_every: 50
