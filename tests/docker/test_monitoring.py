"""The dashboard, the alerts and the docs, against a live gateway's /metrics."""

import json
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.scale.rig import gateway, program, simulated_engine
from tests.processes import wait_until

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
METRIC = re.compile(r"\bgateway_[a-z_]+")
GPU = {"GPU_UTIL": 50, "FB_USED": 1, "FB_FREE": 1, "GPU_TEMP": 60, "POWER_USAGE": 300, "ECC_DBE_VOL_TOTAL": 0}


def promtool(*arguments, given=None):
    done = subprocess.run([program("promtool"), *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """From a gateway that lacks the libraries that its image lacks, read with a key that may use no model."""
    folder = tmp_path_factory.mktemp("monitored")
    (folder / "gpu").write_text("".join(f'DCGM_FI_DEV_{name}{{gpu="0"}} {value}\n' for name, value in GPU.items()))
    absent = [name.replace("-", "_") for name in re.findall(r"(?m)^[\w-]+$", (DOCKER / "engine-only.txt").read_text())]
    command = [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({absent}); import gateway.__main__"]
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as exporter, simulated_engine() as engine:
        threading.Thread(target=exporter.serve_forever, args=(0.01,), daemon=True).start()
        backends = [
            {"name": "a", "url": engine.url, "gpu_metrics_url": f"http://127.0.0.1:{exporter.server_port}/gpu"},
            {"name": "launched", "engine": "simulated"},
        ]
        keys = [{"name": "prometheus", "key_env": "METRICS_KEY", "models": []}]
        with gateway(folder, backends, {"METRICS_KEY": "scrape"}, command, keys=keys) as running:
            wait_until(lambda: running.chat(max_tokens=4, stream=True, ignore_eos=True).status == 200)
            assert running.chat("scrape").status == 404
            wait_until(lambda: running.backends["a"]["gpus"] and running.backends["a"]["load"])
            text = running.call("GET", "/metrics", key="scrape").body.decode()
        exporter.shutdown()
    return text


def test_every_queried_metric_has_samples(page):
    live = {sample.name for family in text_string_to_metric_families(page) for sample in family.samples}
    files = [path for folder in ("grafana", "prometheus", "kubernetes") for path in (DOCKER / folder).rglob("*.*")]
    queried = {name for path in files for name in METRIC.findall(path.read_text())}
    assert len(queried) > 15 and queried - live == set()


def test_the_docs_list_every_metric_and_no_other(page):
    documented = set(METRIC.findall((ROOT / "docs/observability.md").read_text()))
    assert documented == set(re.findall(r"(?m)^# TYPE (\S+)", page))


def test_prometheus_accepts_the_page(page):
    promtool("check", "metrics", given=page)


def test_prometheus_accepts_its_config_and_the_alerts_fire():
    promtool("check", "config", "--syntax-only", DOCKER / "prometheus/prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((DOCKER / "grafana/dashboards/gateway.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules")
