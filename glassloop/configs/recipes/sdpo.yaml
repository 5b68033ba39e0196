# Self-distillation alone on 2 CPU cores. The teacher sees a sibling's correct answer.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {self_distill: true, ema_rate: 0.05}
data: {train: basics, eval: basics}
reward: {name: basics}
objective: {policy_weight: 0, distill_weight: 1, beta: 0.5}
rollout: {prompts_per_step: 6, samples_per_prompt: 4, max_new_tokens: 12, temperature: 0.7}
train: {steps: 16, lr: 1e-5}
