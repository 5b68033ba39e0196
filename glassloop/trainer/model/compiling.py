"""torch.compile, with room for all the graphs that a run needs."""

from collections.abc import Callable
from typing import Any

import torch

# Student, teacher and reference each need graphs for training and for scoring. Past torch's own
# limit of 8, a function silently runs uncompiled.
RECOMPILE_LIMIT = 64


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    with_room = torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)
    return with_room(torch.compile(function, **options))
