# GRPO over two turns on 2 CPU cores. An answer that is right at the second try earns 0.5.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: basics, eval: basics}
reward: {name: basics}
rollout:
  env: retry
  max_turns: 2
  prompts_per_step: 6
  samples_per_prompt: 4
  max_new_tokens: 12
  temperature: 0.7
train: {steps: 16, lr: 1e-5}
