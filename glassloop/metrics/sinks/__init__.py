"""Where the results are written: the run's own files, wandb and TensorBoard."""

from glassloop.metrics.sinks.dashboards import check_sinks as check_sinks
