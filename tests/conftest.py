import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_state_for_wide_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATEWAY_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """No test sees the user's state, or another test's."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("GATEWAY_STATE_DIR", str(folder))
    return folder
