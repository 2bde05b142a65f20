import pytest

from tests.gateway.scale.rig import simulated_engine


@pytest.fixture(scope="session")
def engine():
    with simulated_engine() as process:
        yield process
