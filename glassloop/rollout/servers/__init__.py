"""Sampling on vLLM servers while the trainer trains. Start reading at `rollout.py`."""
