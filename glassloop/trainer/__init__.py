"""The loop, the policy on DeepSpeed, packing, objectives and checkpoints."""
