import os

import pytest

import tensor_engine as te


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.tensor"


@pytest.fixture
def no_fsync(monkeypatch):
    """For tests that commit hundreds of times."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def serial(scratch):
    """Does the same storage operations in the same order each time."""
    with te.Engine(memory="16MiB", scratch=scratch, scheduler="synchronous") as engine:
        yield engine
