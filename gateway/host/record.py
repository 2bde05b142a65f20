"""How the command line finds the gateway that runs on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import psutil

from engines.paths import state_dir
from gateway.config import ServerConfig


class Record(msgspec.Struct):
    url: str
    pid: int
    started: float  # tells the process from a later one with its number
    format: int = 1


def local_url(server: ServerConfig) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)
    return f"{'https' if server.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{server.port}"


@contextmanager
def recorded(server: ServerConfig) -> Iterator[None]:
    path = state_dir() / f"running-{os.getpid()}.json"
    path.write_bytes(msgspec.json.encode(Record(local_url(server), os.getpid(), psutil.Process().create_time())))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def running_gateways() -> list[Record]:
    """Newest first. A record that a killed gateway left behind is cleared away."""
    records = []
    for path in state_dir().glob("running-*.json"):
        with suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode(path.read_bytes(), type=Record)
            if _is_running(record):
                records.append(record)
            else:
                path.unlink()
    return sorted(records, key=lambda record: -record.started)


def _is_running(record: Record) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(record.pid)
        return abs(process.create_time() - record.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
    return False
