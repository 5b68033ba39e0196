# GSPO on MATH, with four updates a rollout.
# For four 80 GB GPUs. Not yet run at this size.
extends: [math_grpo, gspo]
