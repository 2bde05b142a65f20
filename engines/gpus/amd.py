"""Readings of AMD GPUs from the AMD SMI library. They have never been taken on a real card."""

import importlib
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from engines.errors import EngineError
from engines.gpus.gpu import Gpu
from engines.gpus.reading import MIB, GpuReading, fraction, level, number, whole

_LIMIT_COUNTERS = ("ppt", "socket_thm", "hbm_thm", "vr_thm", "prochot")


def rocm_home(root: Path = Path("/")) -> Path:
    return Path(os.environ.get("ROCM_PATH") or root / "opt/rocm")


def identity(gpu: Gpu) -> dict[str, Any]:
    return {"index": gpu.index, "vendor": "rocm", "name": gpu.name, "uuid": gpu.uuid}


class AmdSmi:
    """Every call may block. AMD SMI has its own order of GPUs, so they are matched by PCI address."""

    def __init__(self, gpus: list[Gpu]) -> None:
        # ROCm ships bindings that match its library, but does not install them into any Python.
        shipped = rocm_home() / "share/amd_smi"
        if shipped.is_dir() and str(shipped) not in sys.path:
            sys.path.append(str(shipped))
        try:
            with redirect_stdout(sys.stderr):  # a failing import prints, which would spoil `doctor --json`
                self._api = importlib.import_module("amdsmi")
            self._api.amdsmi_init()
            handles = self._api.amdsmi_get_processor_handles()
        except Exception as error:  # without the library, the import raises KeyError
            raise EngineError(f"AMD SMI is not available: {error!r}") from None
        by_address = {self._ask("gpu_device_bdf", handle): handle for handle in handles}
        self._handles = {gpu: by_address[gpu.pci_address] for gpu in gpus if gpu.pci_address in by_address}
        self._time_limited: dict[Gpu, float] = {}

    def read(self, indices: list[int] | None) -> list[GpuReading]:
        return [self._read(*item) for item in self._handles.items() if indices is None or item[0].index in indices]

    def _ask(self, name: str, *arguments: object) -> Any:
        call = getattr(self._api, f"amdsmi_get_{name}", None)
        try:
            return call(*arguments) if call else None
        except self._api.AmdSmiException:
            return None

    def _read(self, gpu: Gpu, handle: Any) -> GpuReading:
        names = ("gpu_activity", "gpu_vram_usage", "power_info", "energy_count", "gpu_total_ecc_count")
        activity, vram, power, energy, ecc = (self._ask(name, handle) or {} for name in names)
        sensors, current = self._api.AmdSmiTemperatureType, self._api.AmdSmiTemperatureMetric.CURRENT
        temperatures = [self._ask("temp_metric", handle, sensor, current) for sensor in (sensors.HOTSPOT, sensors.EDGE)]
        ticks = number(energy.get("energy_accumulator"), energy.get("power"))  # renamed in ROCm 6.3
        microjoules_a_tick = number(energy.get("counter_resolution"))
        return GpuReading(
            **identity(gpu),
            utilization=fraction(activity.get("gfx_activity")),
            vram_used_bytes=whole(vram.get("vram_used"), scale=MIB),
            vram_total_bytes=whole(vram.get("vram_total"), scale=MIB),
            temperature_c=level(*temperatures),
            power_w=level(*(power.get(f"{kind}socket_power") for kind in ("current_", "average_", ""))),
            energy_j=ticks * microjoules_a_tick / 1e6 if ticks and microjoules_a_tick else None,
            throttled=self._throttled(gpu, self._ask("gpu_metrics_info", handle) or {}),
            ecc_corrected=whole(ecc.get("correctable_count")),
            ecc_uncorrected=whole(ecc.get("uncorrectable_count")),
        )

    def _throttled(self, gpu: Gpu, metrics: dict[str, Any]) -> bool | None:
        """Whether time spent at a limit has grown since the last reading. `violation_status` would block for 100 ms."""
        counters = [number(metrics.get(f"{limit}_residency_acc")) for limit in _LIMIT_COUNTERS]
        if all(counter is None for counter in counters):  # before MI300
            status = whole(metrics.get("throttle_status"))
            return None if status is None else status > 0
        before = self._time_limited.get(gpu)
        self._time_limited[gpu] = now = sum(counter or 0 for counter in counters)
        return None if before is None else now > before
