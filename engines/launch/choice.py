"""Which engine, on which vendor's GPUs, suits this machine."""

import subprocess
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from pydantic import ValidationError

from engines.gpus.devices import Gpu, find_gpus
from engines.launch.container import IMAGES, find_runtime
from engines.launch.errors import LaunchError
from engines.launch.installs import Onnx, inspect_onnx, inspect_vllm
from engines.launch.placement import GPU_VENDORS, Device, visible_devices
from engines.launch.spec import EngineSpec

WEIGHTS_SHARE = 0.75  # of GPU memory. The KV cache needs the rest.
PROVIDERS = {"rocm": "migraphx", "cuda": "cuda", "cpu": "cpu"}  # best first

_PLATFORMS = {"migraphx": "rocm", "cuda": "cuda", "tensorrt": "cuda"}


def best_engine(model: str, gpus: list[Gpu] | None = None) -> EngineSpec:
    """vLLM where a GPU can run it and it is installed, or its image is pulled. Otherwise the ONNX engine."""
    try:
        fallback = EngineSpec(engine="onnx", model=model)
    except ValidationError:
        raise LaunchError(f"{model!r} is neither a Hugging Face id nor a folder") from None
    gpus = find_gpus() if gpus is None else gpus
    if not (setup := best_setup(gpus)):
        return fallback
    platform, image = setup
    needed = _gpus_needed(model, vllm_devices(platform, gpus))
    return EngineSpec(engine="vllm", model=model, vendor=platform, image=image, tensor_parallel=needed)


def best_setup(gpus: list[Gpu]) -> tuple[str, str | None] | None:
    """The vendor that vLLM would run on, and its image if that takes one. An image is never pulled unasked."""
    platforms = [platform for platform in GPU_VENDORS if vllm_devices(platform, gpus)]
    if platforms and (local := inspect_vllm()):
        for platform in platforms:
            if local.platform in (platform, None):
                return platform, None
    return next(((platform, IMAGES[platform]) for platform in platforms if _is_pulled(IMAGES[platform])), None)


def vllm_devices(platform: str, gpus: list[Gpu]) -> list[Device]:
    if all(gpu.vendor != platform for gpu in gpus):
        return []
    return [device for device in visible_devices(platform, gpus) or [] if device.runs_vllm]


def vllm_platform(spec: EngineSpec, gpus: list[Gpu]) -> str:
    if spec.vendor in (*GPU_VENDORS, "cpu"):
        return spec.vendor
    if "rocm" in (spec.image or ""):
        return "rocm"
    usable = [platform for platform in GPU_VENDORS if vllm_devices(platform, gpus)]
    present = [platform for platform in GPU_VENDORS if any(gpu.vendor == platform for gpu in gpus)]
    if spec.gpus and not present:
        raise LaunchError("`gpus` is set, but no GPU was found; see `gateway doctor`, or set `vendor`")
    return (usable or present or ["cpu"])[0]


def onnx_platform(spec: EngineSpec, gpus: list[Gpu]) -> str:
    if spec.provider and spec.provider != "auto":
        platform = _PLATFORMS.get(spec.provider.lower().removesuffix("executionprovider"), "cpu")
    elif spec.vendor in PROVIDERS:
        platform = spec.vendor
    else:
        platform = best_onnx_platform(gpus, inspect_onnx()) if gpus else "cpu"
    if spec.gpus and platform == "cpu":
        raise LaunchError("`gpus` is set, but the ONNX engine has no GPU provider here; see `gateway doctor`")
    return platform


def best_onnx_platform(gpus: list[Gpu], onnx: Onnx) -> str:
    present = {gpu.vendor for gpu in gpus if visible_devices(gpu.vendor, gpus)}
    return next((vendor for vendor in PROVIDERS if vendor in present and PROVIDERS[vendor] in onnx.providers), "cpu")


def _gpus_needed(model: str, devices: list[Device]) -> int:
    """The fewest that hold the weights. A power of two, because it must divide the attention heads."""
    sizes = [device.gpu.vram_bytes or 0 for device in devices if device.gpu and not device.gpu.partitioned]
    weights, count = _weight_bytes(model) if len(sizes) > 1 else 0, 1
    while count * 2 <= len(sizes) and weights > WEIGHTS_SHARE * count * min(sizes[:count]):
        count *= 2
    return count


def _weight_bytes(model: str) -> int:
    """0 if it cannot be told. vLLM will then say what is wrong with the model."""
    from huggingface_hub import model_info

    try:
        if (folder := Path(model).expanduser()).is_dir():
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        else:
            files = model_info(model, files_metadata=True, timeout=10).siblings or []
            sizes = {file.rfilename: file.size or 0 for file in files}
    except Exception:
        return 0
    # Mistral's repositories hold the weights a second time, as consolidated.safetensors.
    return sum(size for name, size in sizes.items() if fnmatch(name, "model*.safetensors"))


def _is_pulled(image: str) -> bool:
    if runtime := find_runtime():
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run([runtime, "image", "inspect", image], capture_output=True, timeout=10).returncode == 0
    return False
