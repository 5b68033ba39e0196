# GRPO on GSM8K, with LoRA adapters on Qwen3-1.7B.
# For one 24 GB GPU. Not yet run at this size.
extends: gsm8k_grpo
model: {lora_rank: 32}
rollout: {prompts_per_step: 32, gpu_memory_utilization: 0.5}
train:
  lr: 1e-5  # ten times the rate of the full weights
  micro_batch_tokens: 4096
  head_chunk_tokens: 512
