# GRPO on programs that must pass unit tests, with Qwen3-4B. Add data.train.
# For four 80 GB GPUs, with bubblewrap. Not yet run at this size.
# A row: {"prompt": "Write add(a, b).", "tests": ["assert add(1, 2) == 3"]}
extends: math_grpo
data:
  train: null
  eval: null
  system: Answer with one Python code block, using only the standard library.
reward: {name: code, max_unreadable_answers: 0}
rollout: {prompts_per_step: 64, max_new_tokens: 2048}
