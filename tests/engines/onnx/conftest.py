import pytest

from tests.engines.onnx.tiny import write_llama


@pytest.fixture(scope="session")
def _graph_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(autouse=True)
def _private_graph_cache(_graph_cache, monkeypatch):
    monkeypatch.setenv("GATEWAY_CACHE_DIR", str(_graph_cache))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))
