"""The `python` tool: runs the model's code in the sandbox, and replies with its output."""

from glassloop.rollout.envs.tools import ToolEnv, ToolError
from glassloop.rollout.sandbox import Sandbox


def python(sandbox: Sandbox) -> ToolEnv:
    def python(code: str) -> str:
        """Run a Python program and get what it prints.
        Only the standard library is available, and nothing is kept between calls.

        Args:
            code: The whole program.
        """
        result = sandbox.run(code, echo=True)
        output = "\n".join(filter(None, [result.stdout.rstrip(), result.stderr.rstrip()]))
        if result.failure:
            kind = TimeoutError if result.timed_out else ToolError
            raise kind(f"The program {result.failure}.\n{output}".strip())
        return output or "(no output: print what you want to see)"

    return ToolEnv(python)
