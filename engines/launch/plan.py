"""From an engine's options and this machine's hardware to the exact commands. Nothing is started here."""

import os
import re
import secrets
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from engines.gpus.devices import Gpu, find_gpus
from engines.launch import container, vllm
from engines.launch.choice import PROVIDERS, best_engine, onnx_platform, vllm_platform
from engines.launch.errors import LaunchError
from engines.launch.installs import find_vllm
from engines.launch.launch import Env, Launch, shell_line
from engines.launch.placement import GPU_VENDORS, Device, place, selection_env
from engines.launch.spec import EngineSpec
from engines.ports import free_port

__all__ = ["Launch", "best_engine", "plan"]


def plan(name: str, spec: EngineSpec, served_name: str, gpus: list[Gpu] | None = None) -> list[Launch]:
    """One launch for each replica. `gpus` stands in for the machine's own."""
    if spec.engine is None:
        raise LaunchError(f"{name} names no engine to launch")
    if spec.engine == "simulated":
        platform, gpus = "simulated", []
    else:
        spec = spec.model_copy(update={"model": _located(spec.model or "")})
        gpus = find_gpus() if gpus is None else gpus
        platform = vllm_platform(spec, gpus) if spec.engine == "vllm" else onnx_platform(spec, gpus)
    placements = place(spec, platform, gpus)
    replicas_on = Counter(device for devices in placements for device in devices)
    launches = []
    for number, (devices, port) in enumerate(zip(placements, _free_ports(spec.replicas), strict=True)):
        launch = Launch(
            name=name if spec.replicas == 1 else f"{name}-{number}",
            url=f"http://127.0.0.1:{port}",
            vendor=spec.vendor or platform,
            gpus=[device.index for device in devices if device.index is not None],
            model=spec.model,
            served_name=served_name,
            command=[],
            env=_environment(spec, platform, devices),
            startup_timeout_s=spec.startup_timeout_s,
            notes=_warnings(spec, platform, devices, gpus),
        )
        if spec.engine == "vllm":
            sharing = max((replicas_on[device] for device in devices), default=1)
            launches.append(_vllm(launch, spec, port, platform, devices, sharing))
        else:
            launches.append(_own_engine(launch, spec, port, platform))
    return launches


def _vllm(launch: Launch, spec: EngineSpec, port: int, platform: str, devices: list[Device], sharing: int) -> Launch:
    name = f"gateway-{re.sub(r'[^a-zA-Z0-9_.-]', '-', launch.name)}-{secrets.token_hex(4)}"

    def serve(env: Env, program: str, *flags: str) -> list[str]:
        start = container.run_command(spec, name, platform, devices, env) if spec.image else [program]
        return [*start, "serve", spec.model or "", *flags]

    notes = list(launch.notes)
    for rank in range(1, 1 if spec.ray else spec.nodes):
        env = launch.env | {"VLLM_HOST_IP": f"NODE_{rank}_ADDRESS"}
        env.pop("PATH", None)  # this machine's
        worker = serve(env, "vllm", "--headless", *vllm.engine_flags(spec, sharing, rank))
        notes.append(f"on node {rank}, run: {shell_line(worker, env)}")
    flags = vllm.server_flags(port, launch.served_name) + vllm.engine_flags(spec, sharing)
    command = serve(launch.env, find_vllm() or "vllm", *flags)
    return replace(launch, command=command, notes=notes, cleanup=container.remove_command(name) if spec.image else [])


def _own_engine(launch: Launch, spec: EngineSpec, port: int, platform: str) -> Launch:
    command, download = [sys.executable, "-m", f"engines.{spec.engine}"], []
    options = {"--port": str(port), "--served-model-name": launch.served_name}
    if spec.engine == "onnx" and spec.model:
        command.append(spec.model)
        # Hardware that was asked for is named to the engine, which then fails rather than fall back to the CPU.
        asked = PROVIDERS[platform] if spec.gpus or spec.vendor in PROVIDERS else None
        chosen = {"--precision": spec.precision and spec.precision.value, "--provider": spec.provider or asked}
        options |= {flag: value for flag, value in chosen.items() if value}
        if not Path(spec.model).is_absolute():
            download = [sys.executable, "-m", "engines.launch.download", spec.model]
    elif spec.model:
        options["--model"] = spec.model
    command += [word for option in options.items() for word in option]
    return replace(launch, command=[*command, *map(str, spec.args)], download=download)


def _environment(spec: EngineSpec, platform: str, devices: list[Device]) -> Env:
    # An inherited VLLM_API_KEY would lock the gateway out of its own engine.
    private = [name for name in os.environ if re.fullmatch(r"GATEWAY_(?!CACHE_DIR$).*|VLLM_API_KEY", name)]
    env: Env = dict.fromkeys(private)
    if spec.engine == "vllm":
        env |= vllm.recommended_env(spec, platform, devices)
    env |= selection_env(platform, devices)
    return env | {name: None if value is None else str(value) for name, value in spec.env.items()}


def _warnings(spec: EngineSpec, platform: str, devices: list[Device], gpus: list[Gpu]) -> list[str]:
    if platform in GPU_VENDORS and all(gpu.vendor != platform for gpu in gpus):
        return [f"warning: no {platform} GPU was found on this machine; see `gateway doctor`"]
    cards = [device.gpu for device in devices if device.gpu and spec.engine == "vllm"]
    warnings = [
        f"warning: vLLM's builds do not cover GPU {card.index} ({card.name}). {card.support.advice}"
        for card in cards
        if not card.runs_vllm
    ]
    if spec.tensor_size > 1 and any(card.partitioned for card in cards):
        warnings.append("warning: tensor parallelism over partitions of a card has given garbage; use `replicas`")
    return warnings


def _located(model: str) -> str:
    """A folder becomes absolute, so that it means the same inside a container. Anything else is a Hugging Face id."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        return str(path.resolve())
    if model.startswith(("/", ".", "~")):
        raise LaunchError(f"the model's folder {model} does not exist")
    return model


def _free_ports(count: int) -> set[int]:
    ports: set[int] = set()
    while len(ports) < count:
        ports.add(free_port())
    return ports
