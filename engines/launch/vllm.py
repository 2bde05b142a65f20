"""vLLM's flags and environment on each vendor."""

import os
import shutil
import sys
from pathlib import Path

from engines.launch.installs import find_vllm
from engines.launch.launch import Env
from engines.launch.placement import Device
from engines.launch.spec import EngineSpec

SHARED_MEMORY_FRACTION = 0.9  # of one card, divided between the replicas on it

# The first three are what the vendor's image sets, and a local install lacks.
_ROCM = {"HIP_FORCE_DEV_KERNARG": "1", "SAFETENSORS_FAST_GPU": "1", "HSA_NO_SCRATCH_RECLAIM": "1"}
_MI300 = {"VLLM_ROCM_USE_AITER": "1", "TORCH_BLAS_PREFER_HIPBLASLT": "1"}


def engine_flags(spec: EngineSpec, sharing: int, node_rank: int = 0) -> list[str]:
    """What every node of an engine is given. `sharing` is how many replicas its busiest card holds."""
    flags: list[object] = []
    if spec.tensor_size > 1:
        flags += ["--tensor-parallel-size", spec.tensor_size]
    if spec.pipeline_parallel > 1:
        flags += ["--pipeline-parallel-size", spec.pipeline_parallel]
    if spec.ray:
        flags += ["--distributed-executor-backend", "ray"]
    elif spec.nodes > 1:
        flags += ["--nnodes", spec.nodes, "--node-rank", node_rank, "--master-addr", spec.head_address]
    if sharing > 1 and not spec.has_flag("--gpu-memory-utilization"):
        flags += ["--gpu-memory-utilization", f"{SHARED_MEMORY_FRACTION / sharing:.3g}"]
    return [str(flag) for flag in (*flags, *spec.args)]


def server_flags(port: int, served_name: str) -> list[str]:
    address = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", served_name]
    return [*address, "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]


def recommended_env(spec: EngineSpec, platform: str, devices: list[Device]) -> Env:
    """A variable that the operator has exported keeps its value."""
    env = {"VLLM_NO_USAGE_STATS": "1"}
    if spec.nodes == 1 and not spec.ray:  # vLLM's internal sockets take no key, so keep them off the network
        env["VLLM_HOST_IP"] = "127.0.0.1"
        if sys.platform == "linux":
            env["GLOO_SOCKET_IFNAME"] = "lo"
    if platform == "rocm":
        env |= _ROCM
        if all(device.gpu is None or device.gpu.support.aiter for device in devices):
            env |= _MI300
            if spec.tensor_size > 1:
                env["NCCL_MIN_NCHANNELS"] = "112"
    recommended: Env = {name: os.environ.get(name, value) for name, value in env.items()}
    if not spec.image and (found := find_vllm()) and not shutil.which("vllm"):
        # An environment that was not activated: vLLM looks for ninja on PATH when it compiles kernels.
        recommended["PATH"] = os.pathsep.join([str(Path(found).parent), *os.get_exec_path()])
    if spec.head_address:
        recommended["VLLM_HOST_IP"] = spec.head_address
    return recommended
