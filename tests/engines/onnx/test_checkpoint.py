"""Downloads, from a small stand-in for the Hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from engines.errors import EngineError
from engines.onnx.checkpoint import fetch

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        files = {str(file.relative_to(hub.folder)): file.read_bytes() for file in hub.folder.rglob("*.*")}
        status, headers, name = 200, {"x-repo-commit": COMMIT}, path.partition(f"/resolve/{COMMIT}/")[2]
        if "owner/model" not in path:
            status, headers, body = 404, {"x-error-code": "RepoNotFound"}, b""
        elif name in hub.gated:
            status, headers, body = 401, {"x-error-code": "GatedRepo"}, b""
        elif name:
            body = files[name]
            headers["etag"] = digest(body)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)} for key, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": key} for key in files]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response_only(status)
        for header in (headers | {"content-length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.requests, hub.gated = shutil.copytree(llama, tmp_path / "repository"), [], []
        (hub.folder / "consolidated.safetensors").write_text("the same weights again")
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def test_only_the_needed_files_are_fetched_and_only_once(hub, llama):
    folder = fetch("owner/model")
    assert {file.name for file in folder.iterdir()} == {file.name for file in llama.iterdir()}
    hub.requests.clear()
    assert (fetch("owner/model"), hub.requests) == (folder, [])


def test_a_folder_inside_a_repository(hub, llama):
    shutil.copytree(llama, hub.folder / "cpu" / "small")
    folder = fetch("owner/model/cpu/small")
    assert (folder / "model.safetensors").exists()
    assert [entry.name for entry in folder.parent.parent.iterdir()] == ["cpu"]


def test_a_gated_model_says_what_to_do_and_works_after_that(hub):
    hub.gated = ["model.safetensors"]
    with pytest.raises(EngineError, match=r"gated.*HF_TOKEN"):
        fetch("owner/model")
    hub.gated = []
    assert (fetch("owner/model") / "model.safetensors").exists()


def test_another_architecture_is_refused_before_its_weights(hub):
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(EngineError, match="is a mamba model"):
        fetch("owner/model")
    assert not [path for path in hub.requests if path.endswith("safetensors")]


@pytest.mark.parametrize(
    ("name", "cause"), [("owner/typo", "no such model"), ("two words", "owner/model"), ("./gone", "not a folder")]
)
def test_bad_names(hub, name, cause):
    with pytest.raises(EngineError, match=cause):
        fetch(name)
