"""Attaches the optional observers of requests. One that is off costs a request nothing."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.config import ServerConfig
from gateway.relay.exchange import Exchange
from gateway.relay.relay import Relay

log = logging.getLogger(__name__)


@asynccontextmanager
async def observing(relay: Relay, server: ServerConfig) -> AsyncIterator[None]:
    async with AsyncExitStack():
        if log.isEnabledFor(logging.DEBUG):
            relay.on_settle.append(_log_request)
        yield


def _log_request(exchange: Exchange) -> None:
    fields = {
        "request_id": exchange.request.id.decode(),
        "model": exchange.model.name,
        "backend": exchange.backend.name if exchange.backend else None,
        "status": exchange.status,
        "key": exchange.caller.name,
    }
    log.debug(f"{exchange.outcome} after {exchange.ended_at - exchange.arrived_at:.3f} s", extra=fields)
