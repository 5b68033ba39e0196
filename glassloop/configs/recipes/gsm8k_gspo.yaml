# GSPO on GSM8K, with four updates a rollout.
# For one 80 GB GPU. Not yet run at this size.
extends: [gsm8k_grpo, gspo]
