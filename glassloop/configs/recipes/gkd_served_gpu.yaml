# Qwen3-14B teaches Qwen3-1.7B from a server. Add data.train.
# For two 80 GB GPUs. Not yet run at this size.
# Training takes the first GPU, so start the server on the second:
#   CUDA_VISIBLE_DEVICES=1 glassloop serve Qwen/Qwen3-14B --vllm='--gpu-memory-utilization 0.75'
extends: gkd_gpu
teacher: {model: null, url: "http://127.0.0.1:8000"}
objective: {beta: 0.5, top_k: 32, top_k_tail: true}  # a server gives only its likeliest tokens
rollout: {sleep: false}
