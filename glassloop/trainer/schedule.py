"""The learning rate, as a function of the step alone."""

import math

from glassloop.configs.schema import TrainConfig


def learning_rate(step: int, config: TrainConfig) -> float:
    """Steps count from 1. Neither the first nor the last is wasted on a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * share[config.schedule])
