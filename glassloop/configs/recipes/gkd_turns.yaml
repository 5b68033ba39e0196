# Distillation over two turns: a wrong answer to the built-in task gets another try.
# For 2 CPU cores, where it has been run.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # in bfloat16, most of so short a run's updates would round away
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {train: basics, eval: basics}
reward: {name: basics}  # it decides who tries again, and is not trained on
objective: {policy_weight: 0, distill_weight: 1, beta: 0.5}
rollout: {env: retry, max_turns: 2, prompts_per_step: 12, samples_per_prompt: 1, max_new_tokens: 12}
eval: {temperature: 1}
train: {steps: 16, lr: 3e-5}
