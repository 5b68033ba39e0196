"""glassloop in float16 on a CPU that lacks it: python -m benchmarks.float16_on_cpu train ...

torch's own float16 matrix product takes minutes a step there. This one gives a GPU's result, with
float16 inputs, a float32 sum and one rounding, at the speed of float32.
"""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glassloop.scripts.cli import main

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.linear, aten.matmul}


class FastProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if op.overloadpacket not in PRODUCTS or args[0].dtype != torch.float16:
            return op(*args, **options)
        out = options.pop("out", None)
        wide = (x.float() if isinstance(x, torch.Tensor) else x for x in args)
        result = op.overloadpacket(*wide, **options).half()
        return result if out is None else out.copy_(result)


if __name__ == "__main__":
    with FastProducts():
        sys.exit(main())
