"""From --url, --backend, --config or nothing, to the backends that a run tests."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from engines.gpus.sources import GpuSource, exporter_source, local_source
from gateway.cli.errors import plain_errors
from gateway.cli.load_options import Where, positive
from loadtests.errors import LoadTestError
from loadtests.running.course import Address
from loadtests.targets import Lineup, checked_url, direct, through_gateway


@contextmanager
def reach(where: Where, routed: bool) -> Iterator[Callable[[], Awaitable[Lineup]]]:
    """Yields the function that finds the backends. A gateway that had to be started stops when the block ends."""
    if sum(map(bool, (where.url, where.backend, where.config))) > 1:
        raise LoadTestError("give only one of --url, --backend and --config")
    if routed and where.backend:
        raise LoadTestError("--routed needs a gateway: give --url or --config in place of --backend")
    if not all(secret.isprintable() for secret in (where.api_key or "", where.admin_token or "")):
        raise LoadTestError("a key or token holds a line break or another control character")
    if where.url and where.admin_token:
        address, token = Address(checked_url(where.url), where.api_key), where.admin_token
        yield lambda: _gateway(where, address, token, routed)
    elif where.url or where.backend:
        yield lambda: _servers(where)
    else:
        from gateway.cli.connection import gateway_for
        from gateway.config import load_config
        from gateway.config.sources import DEFAULT_NAME

        with plain_errors():
            model = where.model or (next(iter(load_config(where.config).models), "") if where.config else DEFAULT_NAME)
        with gateway_for(model, where.config) as gateway:
            address = Address(gateway.url, where.api_key or gateway.api_key)
            yield lambda: _gateway(where, address, gateway.admin_token, routed)


async def _gateway(where: Where, address: Address, admin_token: str, routed: bool) -> Lineup:
    if where.served_name or where.gpus or (routed and where.only):
        raise LoadTestError("--served-name and --gpus go with --backend, and --only does not go with --routed")
    return _adjusted(await through_gateway(address, admin_token, where.model, routed), where)


async def _servers(where: Where) -> Lineup:
    urls = {name: checked_url(url) for name, url in _pairs("--backend", where.backend).items()}
    if where.url:
        url = checked_url(where.url)
        urls = {urlsplit(url).netloc: url}
    served, gpus = _pairs("--served-name", where.served_name, urls), _pairs("--gpus", where.gpus, urls)
    targets = []
    for name, url in urls.items():
        source = _gpu_source(gpus[name]) if name in gpus else None
        targets.append(await direct(name, Address(url, where.api_key), served.get(name, where.model), source))
        targets[-1].routed = bool(where.url)
    return _adjusted(Lineup(where.model or targets[0].facts.model, targets), where)


def _adjusted(lineup: Lineup, where: Where) -> Lineup:
    targets = {target.name: target for target in lineup.targets}
    facts = lineup.behind or {name: target.facts for name, target in targets.items()}
    for name, price in _pairs("--price", where.price, facts).items():
        facts[name].price_per_hour = positive(price)
    if where.only:
        lineup.targets = [targets[name] for name in _pairs("--only", [f"{name}=-" for name in where.only], targets)]
    return lineup


def _pairs(option: str, given: list[str] | None, known: Collection[str] | None = None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        name, _, value = text.partition("=")
        if not name or not value:
            raise LoadTestError(f"{option} takes NAME=VALUE, not {text!r}")
        if name in pairs:
            raise LoadTestError(f"{option} names {name} twice")
        if known is not None and name not in known:
            raise LoadTestError(f"{option} names {name}, but the backends are {', '.join(known)}")
        pairs[name] = value
    return pairs


def _gpu_source(text: str) -> GpuSource:
    if match := re.fullmatch(r"(cuda|rocm)(?::(\d+(?:,\d+)*))?", text):
        return local_source(match[1], [int(index) for index in match[2].split(",")] if match[2] else None)
    checked_url(text)
    return exporter_source(text)
