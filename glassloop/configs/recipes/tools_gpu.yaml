# GRPO on GSM8K, with a calculator.
# For one 80 GB GPU. Not yet run at this size.
# rollout.env=python gives the model a sandboxed interpreter instead.
extends: gsm8k_grpo
rollout:
  env: calculator
  max_turns: 6
  max_new_tokens: 512
  max_episode_tokens: 3072
  prompts_per_step: 32
