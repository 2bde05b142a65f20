import subprocess

import pytest

from tests.gateway.core.conftest import engine, pytest_asyncio_loop_factories, serve  # noqa: F401
from tests.gateway.experiments.rig import set_faults
from tests.processes import GATEWAY, server


@pytest.fixture(scope="session")
def _engines():
    command = *GATEWAY, "engine", "simulated", "--slowdown", "0.05"
    with server(*command, stderr=subprocess.DEVNULL) as cuda, server(*command, stderr=subprocess.DEVNULL) as rocm:
        yield cuda, rocm


@pytest.fixture
def vendors(_engines):
    """The backends of two simulated vendors, free of faults."""
    backends = [
        {"name": name, "url": process.url, "vendor": vendor, "price_per_hour": 3.6}
        for name, vendor, process in zip(("green", "red"), ("cuda", "rocm"), _engines, strict=True)
    ]
    for backend in backends:
        set_faults(backend)
    return backends


@pytest.fixture
def quick(monkeypatch):
    """For a gateway in the test's own process: its clocks run five times as fast."""
    for name in "experiments.COLLECT_S", "experiments.STEER_S", "timeline.MOMENT_S":
        monkeypatch.setattr(f"gateway.experiments.{name}", 0.4 if "MOMENT" in name else 0.1)
