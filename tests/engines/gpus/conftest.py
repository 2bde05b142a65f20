from tests.engines.machines import host_fixture  # noqa: F401
