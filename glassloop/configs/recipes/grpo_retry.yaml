# GRPO over two turns. An answer that is right at the second try earns 0.5.
# For 2 CPU cores, where it has been run.
extends: quickstart
rollout: {env: retry, max_turns: 2}
