"""The Prometheus page."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from gateway.fleet.status import ModelStatus
from gateway.observe.counts import BOUNDS_S, Key, Labels, Ledger

BACKEND = ("model", "backend", "vendor")
_COUNTERS = {
    "requests": ("gateway_requests", "Requests that have ended. 499 means that the client left.", ("status",)),
    "failures": ("gateway_backend_failures", "Attempts that a backend failed, rescued elsewhere or not.", ()),
    "tokens": ("gateway_tokens", "Tokens, as the engines counted them.", ("kind",)),
}
_HISTOGRAMS = {
    "duration": ("gateway_request_duration_seconds", "End-to-end latency of answered requests."),
    "ttft": ("gateway_time_to_first_token_seconds", "Time to the first output of streamed answers."),
    "tpot": ("gateway_time_per_output_token_seconds", "Each streamed answer's mean time per output token."),
}
_LOAD = {
    "running": ("gateway_engine_running", "Requests that the engine is running, from any client."),
    "waiting": ("gateway_engine_waiting", "Requests that wait inside the engine."),
    "kv_usage": ("gateway_engine_kv_usage_ratio", "The share of its KV cache in use."),
    "cache_hits": ("gateway_engine_prefix_cache_hits_total", "Prompt tokens found in its prefix cache."),
    "cache_queries": ("gateway_engine_prefix_cache_queries_total", "Prompt tokens looked up there."),
    "preemptions": ("gateway_engine_preemptions_total", "Requests that it paused for lack of memory."),
}
_GPU = {
    "utilization": ("gateway_gpu_utilization_ratio", "The share of time in which the GPU was busy."),
    "vram_used_bytes": ("gateway_gpu_memory_used_bytes", "GPU memory in use."),
    "vram_total_bytes": ("gateway_gpu_memory_total_bytes", "GPU memory."),
    "temperature_c": ("gateway_gpu_temperature_celsius", "GPU temperature."),
    "power_w": ("gateway_gpu_power_watts", "GPU power draw."),
    "energy_j": ("gateway_gpu_energy_joules_total", "GPU energy since the driver started."),
    "throttled": ("gateway_gpu_throttled", "1 while a power or heat limit slows the GPU."),
    "ecc_corrected": ("gateway_gpu_ecc_corrected_total", "Memory errors that were corrected."),
    "ecc_uncorrected": ("gateway_gpu_ecc_uncorrected_total", "Memory errors that were not."),
}
_BACKEND = {
    "is_up": ("gateway_backend_up", "1 when the backend may take traffic."),
    "is_draining": ("gateway_backend_draining", "1 when an operator has drained it."),
    "simulated": ("gateway_backend_simulated", "1 when its figures come from the simulated engine."),
    "in_flight": ("gateway_in_flight", "Requests that the backend has from this gateway."),
    "crashes": ("gateway_engine_crashes_total", "Crashes of a launched engine."),
}


class _Page(NamedTuple):
    totals: dict[str, float]
    models: dict[str, ModelStatus]

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        backends = [((name, b.name, b.vendor or ""), b) for name, model in self.models.items() for b in model.backends]
        yield from _readings(_BACKEND, BACKEND, backends)
        yield from _readings(_LOAD, BACKEND, [(labels, b.load) for labels, b in backends if b.load])
        gpus = [((*labels, str(gpu.index)), gpu) for labels, b in backends for gpu in b.gpus]
        yield from _readings(_GPU, (*BACKEND, "gpu"), gpus)
        queue = {"queued": ("gateway_queue_depth", "Requests that wait in this gateway for a backend.")}
        yield from _readings(queue, ("model",), [((name,), model) for name, model in self.models.items()])

    def _traffic(self) -> Iterator[Metric]:
        parts: defaultdict[str, defaultdict[Labels, dict[int | str, float]]] = defaultdict(lambda: defaultdict(dict))
        for name, model in self.models.items():  # a series that starts at zero lets `rate` see the first request
            for backend in model.backends:
                labels = (name, backend.name, backend.vendor or "")
                parts["requests"][labels][200] = parts["failures"][labels][""] = 0
        for key, total in self.totals.items():
            labels, measure, part = msgspec.json.decode(key, type=Key)
            parts[measure][labels][part] = total
        for measure, (name, meaning, extra) in _COUNTERS.items():
            counter = CounterMetricFamily(name, meaning, labels=(*BACKEND, *extra))
            for labels, totals in parts[measure].items():
                for part, total in totals.items():
                    counter.add_metric((*labels, str(part)) if extra else labels, total)
            yield counter
        bounds = (*(str(float(bound)) for bound in BOUNDS_S), "+Inf")
        for measure, (name, meaning) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(name, meaning, labels=BACKEND)
            for labels, totals in parts[measure].items():
                counts = accumulate(totals.get(index, 0) for index in range(len(bounds)))
                histogram.add_metric(labels, list(zip(bounds, counts, strict=True)), totals.get(len(bounds), 0))
            yield histogram


def _readings(
    table: dict[str, tuple[str, str]], label_names: tuple[str, ...], rows: Iterable[tuple[tuple[str, ...], object]]
) -> Iterator[Metric]:
    """A value that is missing has no sample."""
    for attribute, (name, meaning) in table.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, meaning, labels=label_names)
        for labels, source in rows:
            if (value := getattr(source, attribute)) is not None:
                family.add_metric(labels, float(value))
        yield family


async def render(ledger: Ledger, models: dict[str, ModelStatus]) -> bytes:
    """In a thread, since a large fleet's page takes long enough to stall streams."""
    return await asyncio.to_thread(generate_latest, _Page(await ledger.tally.totals(), models))
