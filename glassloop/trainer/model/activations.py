"""Keeps fewer activations, by dropping those that one cheap operation gives back.

A product, or an activation function's result, is computed again from its own saved inputs.
Autograd still has those, since it reaches an operation's user before the operation.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHARE_KEPT = 0.55  # in a Llama's layers
# How to compute a result again, by the name of its node in the graph.
_AGAIN: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: F.silu(node._saved_self),
    "GeluBackward0": lambda node: F.gelu(node._saved_self, approximate=node._saved_approximate),
}


def keeping_less() -> AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda get: get())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base  # A linear layer saves a view.
    node = whole.grad_fn if tensor.grad_fn else None
    again = _AGAIN.get(node.name()) if node else None
    # A product saves both factors only if both have a gradient. `_version` is above 0 if the tensor
    # was changed in place, and then its node no longer gives its values.
    is_saved = node and all(source for source, _ in node.next_functions) and not whole._version
    if not (again and is_saved and whole.is_contiguous() and not whole.storage_offset()):
        kept = tensor.detach()  # The tensor itself could be in a cycle with its own node.
        return lambda: kept
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    return lambda: again(node).contiguous().as_strided(*layout)
