"""One request from a client, and the means to answer it."""

import asyncio
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Protocol

from engines.client import JSON, Headers
from gateway.errors import ApiError

if TYPE_CHECKING:
    from gateway.http.connection import Connection

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b\r\n" % (code, _PHRASES.get(code, b"")) for code in range(200, 1000)}


class Listener(Protocol):
    """Whoever is working on a request's answer."""

    def client_left(self) -> None: ...
    def end_with(self, error: ApiError, /) -> None: ...
    def client_is_slow(self, slow: bool, /) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    connection: "Connection"
    transport: asyncio.Transport
    method: bytes
    path: bytes
    query: bytes
    headers: Headers
    keep_alive: bool
    id: bytes = b""
    body: bytes = b""
    reply_headers: bytes = b""  # whole lines that every answer to this request carries
    listener: Listener | None = None
    chunked: bool = True

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        self._begin(status, headers, b"content-length: %d\r\n" % len(body), body)
        self.connection.answered(self)

    def refuse(self, error: ApiError, headers: bytes = b"") -> None:
        body = error.body(typed=self.path.startswith(b"/v1/messages"))
        self.respond(error.status, JSON + error.headers + headers, body)

    def begin_stream(self, status: int, headers: bytes, data: bytes) -> None:
        if self.connection.speaks_http_10():
            self.chunked = self.keep_alive = False
            self._begin(status, headers, b"", data)
        else:
            self._begin(status, headers, b"transfer-encoding: chunked\r\n", _chunk(data))

    def send(self, data: bytes) -> None:
        """`data` is never empty: an empty chunk would end the stream."""
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    def end_stream(self, data: bytes = b"") -> None:
        if not self.transport.is_closing():
            self.transport.write(_chunk(data) + b"0\r\n\r\n" if self.chunked else data)
        self.connection.answered(self)

    def _begin(self, status: int, headers: bytes, framing: bytes, body: bytes) -> None:
        ending = b"connection: keep-alive\r\n\r\n" if self.keep_alive else b"connection: close\r\n\r\n"
        body = b"" if self.method == b"HEAD" else body
        if not self.transport.is_closing():
            self.transport.write(b"".join((_STATUS_LINES[status], self.reply_headers, headers, framing, ending, body)))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
