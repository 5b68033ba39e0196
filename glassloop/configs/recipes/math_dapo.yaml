# DAPO on MATH, with four updates a rollout.
# For four 80 GB GPUs. Not yet run at this size.
extends: [math_grpo, dapo]
rollout: {max_new_tokens: 3072}
reward: {overlong_buffer: 600}
