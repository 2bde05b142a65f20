"""Follows the addresses behind host names, such as a Kubernetes headless Service's."""

import asyncio
import socket
from collections.abc import Iterable

_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


class Discovery:
    def __init__(self) -> None:
        self.addresses: dict[str, list[str]] = {}

    async def refresh(self, hosts: Iterable[str]) -> bool:
        """Whether anything changed."""
        names = sorted(set(hosts))
        found = dict(zip(names, await asyncio.gather(*map(self._resolve, names)), strict=True))
        changed, self.addresses = found != self.addresses, found
        return changed

    async def _resolve(self, host: str) -> list[str]:
        try:
            records = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            # A Service with no ready pod has no name; a resolver that is away says nothing about the pods.
            return [] if error.errno in _NO_SUCH_NAME else self.addresses.get(host, [])
        # A dual-stack pod has an address of each family, and is still one engine.
        family = min(record[0] for record in records)
        return sorted({str(record[4][0]) for record in records if record[0] == family})
