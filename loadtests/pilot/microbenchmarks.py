"""Matrix multiply, FFT and memory copy on each GPU that torch sees, CUDA or ROCm: one JSON line for each.

It runs in another Python and imports nothing of this project. Buffers stay near 1 GiB, to fit beside a loaded engine.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

MATRIX_SIDE = 8192
FFT_POINTS, FFT_BATCH = 4096, 8192
COPY_BYTES = 512 * 1024 * 1024  # twice the MI300X's 256 MiB cache
SECONDS_EACH = 0.5
CHECKED_ROWS = 8


def seconds_per_call(work: Callable[[], Any], wait: Callable[[], None]) -> float:
    """Launches are asynchronous, so they are timed in ever larger batches, each ending in a wait."""
    work()
    calls = 1
    while True:
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        if (elapsed := time.perf_counter() - started) > SECONDS_EACH / 2:
            return elapsed / calls
        calls *= 2


def relative_error(result: Any, truth: Any) -> float:
    error = float((result.cpu().to(truth.dtype) - truth).abs().max() / truth.abs().max())
    return error if math.isfinite(error) else 1.0


def matmul(device: str, wait: Callable[[], None], side: int, precision: str) -> dict[str, Any]:
    left, right, product = (torch.randn(side, side, device=device, dtype=getattr(torch, precision)) for _ in range(3))
    seconds = seconds_per_call(lambda: torch.matmul(left, right, out=product), wait)
    truth = left[:CHECKED_ROWS].cpu().double() @ right[:, :256].cpu().double()
    error = relative_error(product[:CHECKED_ROWS, :256], truth)
    return {"matmul_tflops": 2 * side**3 / seconds / 1e12, "matmul_precision": precision, "matmul_error": error}


def fft(device: str, wait: Callable[[], None], batch: int) -> dict[str, Any]:
    signal = torch.randn(batch, FFT_POINTS, device=device, dtype=torch.complex64)
    seconds = seconds_per_call(lambda: torch.fft.fft(signal), wait)
    truth = torch.fft.fft(signal[:CHECKED_ROWS].cpu().to(torch.complex128))
    operations = 5 * FFT_POINTS * math.log2(FFT_POINTS) * batch  # the customary count for a complex transform
    error = relative_error(torch.fft.fft(signal)[:CHECKED_ROWS], truth)
    return {"fft_gflops": operations / seconds / 1e9, "fft_error": error}


def copy(device: str, wait: Callable[[], None], size: int) -> dict[str, Any]:
    source, destination = (torch.ones(size // 4, device=device, dtype=torch.float32) for _ in range(2))
    seconds = seconds_per_call(lambda: destination.copy_(source), wait)
    return {"copy_gb_per_s": 2 * size / seconds / 1e9}  # each byte is read and written


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU")
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    for index in range(torch.cuda.device_count()):
        torch.cuda.set_device(index)
        device, wait = f"cuda:{index}", torch.cuda.synchronize
        result = {"name": torch.cuda.get_device_name(index), "torch": str(torch.__version__), "runtime": runtime}
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        result |= matmul(device, wait, MATRIX_SIDE, precision)
        torch.cuda.empty_cache()
        result |= fft(device, wait, FFT_BATCH)
        torch.cuda.empty_cache()
        result |= copy(device, wait, COPY_BYTES)
        torch.cuda.empty_cache()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
