# GRPO on MATH, with Qwen3-4B. It validates on MATH-500.
# For four 80 GB GPUs. Not yet run at this size.
extends: gsm8k_grpo
model: {name: Qwen/Qwen3-4B}
data:
  train: DigitalLearningGmbH/MATH-lighteval
  eval: HuggingFaceH4/MATH-500@test
reward: {max_unreadable_answers: 50}  # the gold is read from worked solutions
rollout: {prompts_per_step: 128, max_new_tokens: 3072, gpu_memory_utilization: 0.4}
eval: {samples_per_prompt: 4}
