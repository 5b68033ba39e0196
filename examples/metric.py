"""Metrics: each is logged under custom/, and split by correctness and category.

glassloop train quickstart 'metrics.custom=[examples/metric.py:distinct,examples/metric.py:sure]'
"""


def distinct(trajectory) -> float:
    """Returns one number for the sample: the share of its tokens that are not repeats."""
    return len(set(trajectory.response_ids)) / max(len(trajectory.response_ids), 1)


def sure(trajectory):
    """Returns whether the policy was sure of each token. Such a metric is split by position too."""
    return trajectory.tokens["entropy"] < 0.5
