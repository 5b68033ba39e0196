import os
import runpy
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from support.gpus import count_gpus, need_cpu_vllm

# Two threads are several times slower than one when another process is busy.
os.environ["OMP_NUM_THREADS"] = "1"
# Otherwise gloo's thread pre-empts the one whose lock it needs, and spins. With more processes than
# cores, that makes each collective operation three times as slow. Child processes inherit this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# Most tests compare against float32 and float64 on the CPU, wherever they run. Those marked `gpu`
# start processes that see the cards again. The variable reaches xdist's workers too.
os.environ.setdefault("TESTS_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files without a slow test go last, so that both of xdist's workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
    names_vllm = any(isinstance(value, str) and value == "vllm" for value in parameters)
    if names_vllm or item.get_closest_marker("cpu_vllm"):
        need_cpu_vllm()
    if item.get_closest_marker("gpu") and not count_gpus():
        pytest.skip("torch finds no GPU on this machine")


@pytest.fixture(scope="session")
def models(tmp_path_factory, cluster):
    """`models(kind)` is the folder of a tiny model. See `tiny.KINDS`."""
    from support.tiny import make_model

    @cache
    def folder(kind="llama"):
        made = make_model(tmp_path_factory.mktemp(kind), kind) if cluster.rank == 0 else None
        return cluster.gather(made)[0]

    return folder


@pytest.fixture(scope="session")
def cluster():
    from glassloop.distributed import join_cluster

    return join_cluster()
