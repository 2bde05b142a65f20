"""A keep-alive HTTP/1.1 client for one engine.

Replies are handed to a `Receiver` straight from the socket's read callback: a task switch per
chunk would cost more than all the rest of relaying it. `fetch` and `call` are for everything else.
"""

import asyncio
import socket
import ssl
from collections import deque
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit

import httptools
import msgspec

from engines.errors import EngineError, EngineUnreachable, ReplyBroken, RequestRefused
from engines.protocol import BAD_JSON, error_message

CONNECT_TIMEOUT_S = 5.0
IDLE_S = 4.0  # vLLM closes a connection after 5 idle seconds
STALE_CLOSE_S = 1.0  # a close this soon after reuse is an idle timer that crossed our request
MAX_HEAD_BYTES = 64 * 1024
MAX_REPLY_BYTES = 256 * 1024 * 1024
JSON = b"content-type: application/json\r\n"

T = TypeVar("T")
Headers = dict[bytes, bytes]


class Receiver(Protocol):
    """Hears one reply: its head, any data, and then exactly one of end and failure, unless cancelled."""

    def on_head(self, status: int, headers: Headers, /) -> None: ...
    def on_data(self, data: bytes, /) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self, error: EngineError, /) -> None: ...


class Bypass(Protocol):
    def take(self, read: bytes, /) -> bool:
        """True if it has dealt with the read, which it may do only with whole HTTP chunks."""


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Transfer:
    """One request on its way. Every method is safe to call after it has ended."""

    __slots__ = ("connection", "dialing", "message", "receiver")

    def __init__(self, message: tuple[bytes, ...], receiver: Receiver) -> None:
        self.message = message
        self.receiver = receiver
        self.connection: Connection | None = None
        self.dialing: asyncio.Task[None] | None = None

    def cancel(self) -> None:
        """Close the socket, which makes the engine abort. The receiver hears nothing more."""
        if self.connection:
            self.connection.drop()
        elif self.dialing:
            self.dialing.cancel()

    def bypass(self, taker: Bypass) -> None:
        """For use in `on_data`. Reads go to `taker`, and not the parser, until it declines one."""
        if self.connection:
            self.connection.bypass = taker

    def expect_trickle(self) -> None:
        """Linux acknowledges each small read at once, which is a sixth of what relaying it costs. This halves that.

        A server that waits for acknowledgements is held up once, by 40 ms, and the kernel then goes back to its habit.
        """
        if self.connection and hasattr(socket, "TCP_QUICKACK"):
            with suppress(OSError):  # it has just closed
                self.connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def pause(self) -> None:
        if self.connection:
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        if self.connection:
            self.connection.transport.resume_reading()


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, client: "Client") -> None:
        self.client = client
        self.call_soon = asyncio.get_running_loop().call_soon
        self.bypass: Bypass | None = None
        self.transfer: Transfer | None = None
        self.idle_since = 0.0
        self.stale_until = 0.0
        self.head_bytes = 0
        self.status = 0
        self.head: Headers | None = None
        self.complete = self.keep_alive = self.ends_at_close = False
        self.raw_headers: Headers = {}
        self.parts: list[bytes] = []
        # The parser calls these two often; built-in methods spare a Python frame each time.
        self.on_header = self.raw_headers.__setitem__
        self.on_body = self.parts.append
        self.parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.socket = transport.get_extra_info("socket")

    def begin(self, transfer: Transfer) -> None:
        self.transfer, transfer.connection = transfer, self
        self.head_bytes = self.status = 0
        # Writes that leave together, after this round of reads, wake their readers less often: a tenth less CPU.
        self.call_soon(self._write, transfer)

    def _write(self, transfer: Transfer) -> None:
        if self.transfer is transfer and not self.transport.is_closing():
            self.transport.writelines(transfer.message)

    def on_headers_complete(self) -> None:
        if self.status:  # the rest of it would reach whoever uses the connection next
            raise ReplyBroken("a second reply to one request")
        status = self.parser.get_status_code()
        if status >= 200:
            self.status = status
            self.head = head = {name.lower(): value for name, value in self.raw_headers.items()}
            self.ends_at_close = b"content-length" not in head and b"transfer-encoding" not in head
        self.raw_headers.clear()

    def on_message_complete(self) -> None:
        self.complete = self.status != 0
        self.keep_alive = self.parser.should_keep_alive()

    def data_received(self, data: bytes) -> None:
        if self.bypass is not None:
            if self.bypass.take(data):
                return
            self.bypass = None
        transfer = self.transfer
        if transfer is None:
            self.drop()
            return
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the reply is not valid HTTP ({error})")
            return
        if self.head is not None:
            head, self.head = self.head, None
            transfer.message = ()
            transfer.receiver.on_head(self.status, head)
        elif not self.status:
            self.parts.clear()  # of an interim reply
            self.head_bytes += len(data)
            if self.head_bytes > MAX_HEAD_BYTES:
                self._fail("the reply's headers are too large")
        parts = self.parts
        if parts and self.transfer is transfer:
            body = b"".join(parts)
            parts.clear()
            transfer.receiver.on_data(body)
            if self.bypass is not None and (self.complete or not _ends_with_chunk(data, body)):
                self.bypass = None
        if self.complete and self.transfer is transfer:
            self.complete = False
            self.transfer = transfer.connection = None
            if self.keep_alive:
                self.client.keep(self)
            else:
                self.transport.close()
            transfer.receiver.on_end()

    def connection_lost(self, error: Exception | None) -> None:
        del self.parser  # breaks the cycle, so that memory goes back at once
        transfer = self.transfer
        if transfer is None:
            return
        self.transfer = transfer.connection = None
        if self.status and self.ends_at_close and error is None:
            transfer.receiver.on_end()
        elif not self.status and not self.head_bytes and monotonic() < self.stale_until:
            self.client.dial(transfer, ReplyBroken)  # if it is gone, this request may be what killed it
        else:
            transfer.receiver.on_failure(ReplyBroken("the engine closed the connection before its reply was complete"))

    def drop(self) -> None:
        self.bypass = None
        if transfer := self.transfer:
            self.transfer = transfer.connection = None
        self.transport.abort()

    def _fail(self, cause: str) -> None:
        transfer = self.transfer
        self.drop()
        if transfer:
            transfer.receiver.on_failure(ReplyBroken(cause))


def _ends_with_chunk(read: bytes, body: bytes) -> bool:
    """A line break that is not the body's is a chunk's, and after a line feed only the one that closes it can come."""
    return read.endswith(b"\n\r\n") and body.endswith(b"\n") and not body.endswith(b"\r\n")


class Client:
    """Opens as many connections as there are requests. `url` may end in `/v1` or not; paths start at the root."""

    def __init__(self, url: str, api_key: str | None = None, ca_file: str | None = None) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        authority = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{authority}{prefix}"
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if secure else 80)
        self.address = self.host  # what to dial; set it to reach one of the addresses behind a name
        self._tls = (ssl.create_default_context(cafile=ca_file) if ca_file else _system_tls()) if secure else None
        self._prefix = prefix.encode()
        self._headers = f"host: {authority}\r\n".encode()
        if api_key:
            self._headers += f"authorization: Bearer {api_key}\r\n".encode()
        self._idle: deque[Connection] = deque()
        self._dialing: set[asyncio.Task[None]] = set()
        self._closed = False

    def send(self, method: bytes, path: bytes, body: bytes, receiver: Receiver, headers: bytes = JSON) -> Transfer:
        """Start a request. `headers` is whole lines. The receiver is never called before this returns."""
        fields = (method, self._prefix, path, self._headers, headers, len(body))
        head = b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % fields
        transfer = Transfer((head, body), receiver)
        now = monotonic()
        while self._idle:
            connection = self._idle.pop()
            if now - connection.idle_since < IDLE_S and not connection.transport.is_closing():
                connection.stale_until = now + STALE_CLOSE_S
                connection.begin(transfer)
                return transfer
            connection.transport.close()
        self.dial(transfer)
        return transfer

    async def fetch(
        self, method: str, path: str, body: bytes = b"", *, headers: bytes = JSON, timeout_s: float = 10.0
    ) -> Reply:
        """The whole reply, whatever its status."""
        collector = _Collector()
        transfer = self.send(method.encode(), path.encode(), body, collector, headers)
        try:
            async with asyncio.timeout(timeout_s):  # `wait_for` can swallow a cancellation in Python 3.11
                return await collector.reply
        except TimeoutError:
            raise ReplyBroken(f"no reply to {method} {path} within {timeout_s:g} s") from None
        finally:
            transfer.cancel()

    async def call(
        self, path: str, into: type[T], payload: Any = None, *, headers: bytes = JSON, timeout_s: float = 10.0
    ) -> T:
        """GET, or POST `payload` as JSON, and decode a successful reply."""
        method, body = ("GET", b"") if payload is None else ("POST", msgspec.json.encode(payload))
        reply = await self.fetch(method, path, body, headers=headers, timeout_s=timeout_s)
        if reply.status >= 300:
            raise RequestRefused(reply.status, error_message(reply.body))
        try:
            return msgspec.json.decode(reply.body, type=into)
        except BAD_JSON as error:
            raise ReplyBroken(f"unexpected reply to {path}: {error}") from None

    def close(self) -> None:
        """Close idle connections now, and busy ones as they finish."""
        self._closed = True
        while self._idle:
            self._idle.pop().transport.close()

    def keep(self, connection: Connection) -> None:
        connection.idle_since = now = monotonic()
        connection.transport.resume_reading()
        self._idle.append(connection)
        if self._closed or now - self._idle[0].idle_since > IDLE_S:
            self._idle.popleft().transport.close()

    def dial(self, transfer: Transfer, failure: type[EngineError] = EngineUnreachable) -> None:
        transfer.dialing = task = asyncio.create_task(self._connect(transfer, failure))
        self._dialing.add(task)
        task.add_done_callback(self._dialing.discard)

    async def _connect(self, transfer: Transfer, failure: type[EngineError]) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self),
                    self.address,
                    self.port,
                    ssl=self._tls,
                    server_hostname=self.host if self._tls else None,
                )
            if connection.transport.is_closing():
                raise ConnectionResetError("closed at once")
        except OSError as error:
            transfer.dialing = None
            transfer.receiver.on_failure(failure(f"cannot reach {self.url}: {str(error) or 'timed out'}"))
        else:
            transfer.dialing = None
            connection.begin(transfer)


@cache
def _system_tls() -> ssl.SSLContext:
    """Reading the system's authorities takes some 20 ms."""
    return ssl.create_default_context()


class _Collector:
    def __init__(self) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._body = bytearray()

    def on_head(self, status: int, headers: Headers) -> None:
        self._status, self._headers = status, headers

    def on_data(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > MAX_REPLY_BYTES:
            self.on_failure(ReplyBroken("the reply is too large"))

    def on_end(self) -> None:
        if not self.reply.done():
            self.reply.set_result(Reply(self._status, self._headers, bytes(self._body)))

    def on_failure(self, error: EngineError) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)
