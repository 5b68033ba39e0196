"""A small, fast GRPO trainer for language models."""
