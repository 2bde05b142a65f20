"""Which GPUs each replica gets, and the variables that make it see only those."""

import os
from dataclasses import dataclass

from engines.gpus.devices import Gpu
from engines.launch.errors import LaunchError
from engines.launch.launch import Env
from engines.launch.spec import EngineSpec

GPU_VENDORS = ("cuda", "rocm")


@dataclass(frozen=True)
class Device:
    selector: str  # what the vendor's runtime calls it
    gpu: Gpu | None  # None if this machine does not show it, as when a config is tried out on a laptop

    @property
    def index(self) -> int | None:
        if self.gpu:
            return self.gpu.index
        return int(self.selector) if self.selector.isdecimal() else None

    @property
    def runs_vllm(self) -> bool:
        return self.gpu is None or self.gpu.runs_vllm


def visible_devices(platform: str, gpus: list[Gpu]) -> list[Device] | None:
    """What the variables that this process inherited leave it. None when nothing is known."""
    ours = [gpu for gpu in gpus if gpu.vendor == platform]
    devices = [Device(str(gpu.index), gpu) for gpu in ours if gpu.accessible] if ours else None
    if platform == "cuda":
        filters = [os.environ.get("CUDA_VISIBLE_DEVICES")]
    else:  # ROCR filters first and HIP counts within the rest. Here, empty means unset.
        hip = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        filters = [os.environ.get("ROCR_VISIBLE_DEVICES") or None, hip or None]
    for selectors in filters:
        if selectors is not None:
            devices = _narrow(devices, selectors)
    return devices


def _narrow(devices: list[Device] | None, selectors: str) -> list[Device]:
    """Like the runtimes, stop at the first entry that names no device."""
    left = []
    for selector in map(str.strip, selectors.split(",")):
        named = [
            device
            for position, device in enumerate(devices or [])
            if selector == str(position) or (selector and device.gpu and (device.gpu.uuid or "").startswith(selector))
        ]
        if named:
            left.append(named[0])
        elif selector.startswith("MIG-") or (devices is None and (selector.isdecimal() or selector.startswith("GPU-"))):
            left.append(Device(selector, None))
        else:
            break
    return left


def place(spec: EngineSpec, platform: str, gpus: list[Gpu]) -> list[list[Device]]:
    """One list of devices for each replica. `spec.gpus` counts within the visible devices."""
    if platform not in GPU_VENDORS or spec.ray:
        return [[] for _ in range(spec.replicas)]
    each, needed = spec.gpus_each, spec.gpus_each * spec.replicas
    visible = visible_devices(platform, gpus)
    if visible is None:
        chosen = [Device(str(number), None) for number in spec.gpus or range(needed)]
    elif (highest := max(spec.gpus or [needed - 1])) >= len(visible):
        raise LaunchError(
            f"this takes {platform} GPU number {highest}, counting from 0, but {len(visible)} can be used here; "
            "`gateway doctor` lists them"
        )
    elif spec.gpus:
        chosen = [visible[number] for number in spec.gpus]
    else:  # pass over a display adapter or an old card
        chosen = sorted(visible, key=lambda device: not device.runs_vllm)[:needed]
    return [chosen[at : at + each] for at in range(0, needed, each)]


def selection_env(platform: str, devices: list[Device]) -> Env:
    if not devices:
        return {}
    selectors = ",".join(device.selector for device in devices)
    if platform == "cuda":
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": selectors}
    # vLLM refuses to start if these two differ, and ignores ROCR's filter, which the selectors already account for.
    return {"HIP_VISIBLE_DEVICES": selectors, "CUDA_VISIBLE_DEVICES": selectors, "ROCR_VISIBLE_DEVICES": None}
