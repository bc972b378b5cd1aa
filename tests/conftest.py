import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tensor_engine as te
from tensor_engine.execute.sort import combine, sorter
from tensor_engine.runtime import budget

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
examples = int(os.environ.get("SOAK_EXAMPLES", 300))
settings.register_profile(
    "soak", settings.get_profile("quick"), max_examples=examples, derandomize=False, print_blob=True
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def engine(scratch):
    """The least budget that users can give."""
    with te.Engine(memory="16MiB", scratch=scratch, workers=2) as engine:
        yield engine


@pytest.fixture
def tiny(scratch, monkeypatch):
    """A budget far below that, so that a few thousand entries spill and take several merge passes."""
    monkeypatch.setattr(budget, "MIN_MEMORY", 0)
    monkeypatch.setattr(budget, "MIN_SHARE", 2**12)
    monkeypatch.setattr(sorter, "_BLOCK_BYTES", (2**9, 2**9))
    monkeypatch.setattr(combine, "_CACHED", 100)
    with te.Engine(memory="64KiB", scratch=scratch, workers=2) as engine:
        yield engine


@pytest.fixture(scope="session")
def samples():
    """Real files, which are not part of the project. They are read in place."""
    folder = Path(os.environ.get("TENSOR_ENGINE_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("the sample files are absent")
    return folder


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Two worker processes on loopback."""
    from tests.support import local_client

    with local_client(tmp_path_factory.mktemp("workers")) as client:
        yield client


@pytest.fixture
def on_cluster(client, scratch):
    with te.Engine(memory="16MiB", scratch=scratch, scheduler=client) as engine:
        yield engine
