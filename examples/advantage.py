"""An advantage estimator: RLOO compares each sample with the mean of the others.

glassloop train quickstart objective.advantage=examples/advantage.py:leave_one_out
"""


def leave_one_out(rewards: list[float], trajectories: list) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)  # samples with an advantage of exactly 0 skip the backward pass
    return [reward - (sum(rewards) - reward) / (len(rewards) - 1) for reward in rewards]
