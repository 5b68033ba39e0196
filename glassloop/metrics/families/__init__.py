"""One declaration for each metric. To add a metric, add a `Metric` to its family's list."""

from glassloop.metrics.families import distillation, mismatch, policy, responses, rewards, speed

FAMILIES = (policy, mismatch, rewards, responses, distillation, speed)
METRICS = [metric for family in FAMILIES for metric in family.METRICS]
