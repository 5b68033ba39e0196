# For two 80 GB GPUs; not yet run at this size. Add data.train. On the second GPU, start:
#   glassloop serve Qwen/Qwen3-14B --vllm='--gpu-memory-utilization 0.75'
model:
  name: Qwen/Qwen3-1.7B
teacher:
  url: http://127.0.0.1:8000
data:
  template_args: {enable_thinking: false}
objective: {policy_weight: 0, distill_weight: 1, beta: 0.5, top_k: 32, top_k_tail: true}
rollout: {prompts_per_step: 64, samples_per_prompt: 4, max_new_tokens: 1024}
eval: {temperature: 1}
train: {steps: 200, lr: 1e-5, micro_batch_tokens: 8192, gradient_checkpointing: true, save_every: 50}
