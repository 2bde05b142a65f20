from tests.gateway.core.conftest import a, b, engine, pytest_asyncio_loop_factories, serve  # noqa: F401
