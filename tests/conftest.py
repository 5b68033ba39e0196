import os
import runpy
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# Two threads are several times slower than one when another process is busy.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests compare against float32 and float64 on the CPU, wherever they run.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not beside this checkout, in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory, cluster):
    """`models(kind)` is the folder of a tiny model. See `tiny.KINDS`."""
    from tiny import make_model

    @cache
    def folder(kind="llama"):
        made = make_model(tmp_path_factory.mktemp(kind), kind) if cluster.rank == 0 else None
        return cluster.gather(made)[0]

    return folder


@pytest.fixture(scope="session")
def cluster():
    from glassloop.trainer.cluster import join_cluster

    return join_cluster()
