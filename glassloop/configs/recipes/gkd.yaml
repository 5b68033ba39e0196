# On-policy distillation: SmolLM2-360M teaches 135M. Add data.train and data.eval.
# For 2 CPU cores, where it has been run.
# The rows need prompts alone. With reward.name, rewards are logged too.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # in bfloat16, most of so short a run's updates would round away
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
objective: {policy_weight: 0, distill_weight: 1, beta: 0.5}
rollout: {prompts_per_step: 8, samples_per_prompt: 1, max_new_tokens: 32}
eval: {temperature: 1, max_prompts: 64}
train: {steps: 16, lr: 3e-5}
