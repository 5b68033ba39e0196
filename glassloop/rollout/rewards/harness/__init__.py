"""What the `code` reward runs in the sandbox. These modules use only the standard library."""

import marshal
from functools import cache
from pathlib import Path

MODULES = ("plain", "mirrors", "requests", "peer", "main")  # each imports only those before it


@cache
def source() -> str:
    """One program that holds the modules. They are compiled here, to save that time in each run."""
    lines = ["import marshal, sys"]
    for name in MODULES:
        text = Path(__file__).with_name(f"{name}.py").read_text()
        code = marshal.dumps(compile(text, name, "exec")).hex()
        lines += [
            f"module = sys.modules['{__name__}.{name}'] = type(sys)('{name}')",
            f"exec(marshal.loads(bytes.fromhex('{code}')), vars(module))",
        ]
    return "\n".join([*lines, "module.main()"])
