# GRPO with a calculator for one 80 GB GPU; not yet run at this size. Add data.train.
# rollout.env=python gives the model a sandboxed interpreter instead.
model:
  name: Qwen/Qwen3-1.7B
data:
  template_args: {enable_thinking: false}
reward: {name: math}
rollout:
  env: calculator
  max_turns: 6
  max_new_tokens: 512
  max_episode_tokens: 3072
  prompts_per_step: 32
  samples_per_prompt: 8
train: {steps: 200, lr: 1e-6, micro_batch_tokens: 8192, gradient_checkpointing: true, save_every: 50}
