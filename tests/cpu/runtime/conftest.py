import pytest

from tests.support.native_kernels import load_kernels


@pytest.fixture(scope="session")
def library():
    return load_kernels()


@pytest.fixture
def many_cpus(monkeypatch):
    """Let runs hire more workers than this machine may have cores."""
    monkeypatch.setattr("nnweave_cpu.runtime.table_maker.allowed_cpus", lambda: 8)
