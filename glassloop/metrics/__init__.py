"""Computes, stores and explains a run's metrics. It needs numpy, but neither torch nor an engine.

`compute_metrics` gives another trainer the same numbers.
"""

from glassloop._lazy import lazy_exports

_EXPORTS = {"compute_metrics": ".standalone"}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
