"""The source that runs first in the sandbox. It sets the limits, and then runs the program."""

import os
import resource
import site
import sys

FILE = "program.py"


def confine(user: int, limits: list[str]) -> None:
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, _, amount in (limit.partition("=") for limit in limits):
        kind = getattr(resource, f"RLIMIT_{name}")
        ceiling = resource.getrlimit(kind)[1]
        most = int(amount) if ceiling == resource.RLIM_INFINITY else min(int(amount), ceiling)
        resource.setrlimit(kind, (most, most))
    os.environ.clear()


def execute(source: str, echo: bool) -> None:
    site.setquit()  # defines exit() and quit(), which `python -S` leaves out
    module = sys.modules["__main__"] = type(sys)("__main__")
    sys.argv = [FILE]
    try:
        if echo:
            import ast

            tree = ast.parse(source, FILE)
            last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
            exec(compile(tree, FILE, "exec"), vars(module))
            exec(compile(ast.Interactive(last), FILE, "single"), vars(module))
        else:
            exec(compile(source, FILE, "exec"), vars(module))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache[FILE] = (len(source), None, source.split("\n"), FILE)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == FILE]
        places = [f"line {frame.lineno}: {frame.line}\n" for frame in frames[-3:]]
        sys.exit("".join(places + traceback.format_exception_only(error)).rstrip())


if __name__ == "__main__":
    descriptor, echo, user = map(int, sys.argv[1:4])
    with open(descriptor, encoding="utf-8") as file:
        source = file.read()
    confine(user, sys.argv[4:])
    os.write(1, b"\0")  # tells the runner to start the clock, and to blame failures on the program
    execute(source, bool(echo))
