"""A GRPO and distillation trainer: a core of six files of about 950 lines, in about 31,000 in all.

The names in `__all__`, here and in `glassloop.metrics`, are the public Python interface.
"""

from glassloop._lazy import lazy_exports

__version__ = "0.1.0"

_EXPORTS = {
    "Config": ".configs.schema",
    "Finding": ".metrics.diagnosis.finding",
    "ToolEnv": ".rollout.envs.tools",
    "UserError": ".errors",
    "evaluate": ".trainer.launch",
    "load_config": ".configs.loader",
    "rule": ".metrics.diagnosis.finding",
    "train": ".trainer.launch",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
