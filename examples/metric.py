"""Metrics: each is logged under custom/, and split by correctness and category.

glassloop train quickstart 'metrics.custom=[examples/metric.py:distinct,examples/metric.py:sure]'
"""


def distinct(trajectory) -> float:
    """A number for each sample: the share of its tokens that are not repeats."""
    return len(set(trajectory.response_ids)) / max(len(trajectory.response_ids), 1)


def sure(trajectory):
    """Or one for each token, which is also split by position: whether the policy was sure."""
    return trajectory.tokens["entropy"] < 0.5
