"""Loaded by the tests and by every Python process that they start, to spend less on overheads."""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

# vLLM and DeepSpeed sweep the whole heap about ten times in a start and a stop, to measure memory.
# With their modules loaded, that is a third of a tiny run. Automatic collection goes on.
_collect = gc.collect
gc.collect = lambda generation=2: _collect(min(generation, 1))
gc.collect.__wrapped__ = _collect
gc.set_threshold(50_000, 10, 10)
# Python's own sweeps at exit take two seconds. Without them nanobind reports leaks, so only the
# launches of several ranks ask for this. One in test_servers.py still exits in the ordinary way.
if os.getenv("TESTS_QUICK_EXIT"):
    atexit.register(gc.freeze)
# No test cuts the power, so none needs to wait for the disk. A bad descriptor still raises.
os.fsync = lambda file: os.fstat(file if isinstance(file, int) else file.fileno()) and None


def describe_the_cpu_once(cpuinfo):
    """DeepSpeed's import waits over a second for this. Child processes inherit the answer."""
    name, ask = "TESTS_CPU_INFO", cpuinfo.get_cpu_info_json
    cpuinfo.get_cpu_info_json = lambda: os.getenv(name) or os.environ.setdefault(name, ask())


def inspect_models_in_place(registry):
    """vLLM starts a process for each new architecture, only to keep CUDA out of this one."""
    if os.getenv("CUDA_VISIBLE_DEVICES") == "":
        registry._run_in_subprocess = lambda inspect: inspect()


def register_kernels_once(dispatcher):
    """Each new engine would search every module again for kernels that are already replaced."""
    register, done = dispatcher.register_kernels, []

    def register_if_new(kernels):
        if done != [kernels]:
            register(kernels)
            done[:] = [dict(kernels)]

    dispatcher.register_kernels = register_if_new


AFTER_IMPORT = {
    "cpuinfo.cpuinfo": describe_the_cpu_once,
    "vllm.model_executor.models.registry": inspect_models_in_place,
    "vllm.triton_utils.dispatcher": register_kernels_once,
}


class Finder:
    """Applies `AFTER_IMPORT`, so that no process imports a module that it does not need."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in AFTER_IMPORT or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), AFTER_IMPORT[name](module))
        return spec


sys.meta_path.insert(0, Finder)
