# As `gkd`, from a server: glassloop serve HuggingFaceTB/SmolLM2-360M-Instruct
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  url: http://127.0.0.1:8000
objective: {policy_weight: 0, distill_weight: 1, beta: 0.5, top_k: 20, top_k_tail: true}
rollout: {prompts_per_step: 8, samples_per_prompt: 1, max_new_tokens: 32}
eval: {temperature: 1, max_prompts: 64}
train: {steps: 16, lr: 3e-5}
