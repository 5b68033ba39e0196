# The quickstart with LoRA adapters in place of the full weights.
# For 2 CPU cores, where it has been run.
extends: quickstart
model: {lora_rank: 16}
train: {lr: 2e-4}  # adapters need a far higher rate
