"""A uvicorn protocol class that hands whole requests to a handler, with no task or ASGI message in between.

Of uvicorn's internals it relies on the constructor's keywords, `server_state.connections` and `shutdown()`.
"""

import asyncio
import logging
from collections import deque
from typing import Any, Protocol, cast

import httptools

from engines.client import Headers
from gateway.errors import ApiError
from gateway.http.request import Request

MAX_HEAD_BYTES = 64 * 1024
MAX_PARTS = 1024
IDLE_S = 75  # longer than the 60 s after which load balancers drop a connection themselves
SEND_S = 15  # a request may take this long to arrive, and a second more for each MIN_BYTES_PER_S of it
MIN_BYTES_PER_S = 8 * 1024
UNREAD_S = 120  # how long a client may leave an answer unread
LINGER_S = 5  # closing on a client that is still sending would reset the connection before it reads our answer

log = logging.getLogger(__name__)


class Handler(Protocol):
    def handle(self, request: Request, /) -> None: ...

    def screen(self, request: Request, /) -> int:
        """Judge a request by its head: raise ApiError, or return how large its body may be."""

    def refuse(self, request: Request, error: ApiError, /) -> None: ...


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, handler: Handler, *, server_state: Any, **_: Any) -> None:
        self.handler = handler
        self.call_soon = asyncio.get_running_loop().call_soon
        self.siblings: set[Connection] = server_state.connections
        self.arriving: Request | None = None  # its head is in, and its body is not
        self.waiting: deque[Request] = deque()
        self.active: Request | None = None
        self.received = 0  # bytes of the unfinished request
        self.joined = 0  # how many of `parts` are already joined from smaller ones
        self.unread = 0  # bytes that the client had not taken at the last tick
        self.seconds = 0  # since the state that `tick` times began
        self.body_limit = 0  # known once the arriving request has been screened
        self.discarding = self.slow = False
        self.target: list[bytes] = []
        self.raw_headers: Headers = {}
        self.parts: list[bytes] = []
        # Built-in methods spare a Python frame for each call that the parser makes.
        self.on_url = self.target.append
        self.on_header = self.raw_headers.__setitem__
        self.on_body = self.parts.append
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.siblings.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.siblings.discard(self)
        self.waiting.clear()
        self.arriving = None
        del self.parser  # breaks the cycle, so that memory goes back at once
        request, self.active = self.active, None
        if request and request.listener:
            listener, request.listener = request.listener, None
            listener.client_left()

    def data_received(self, data: bytes) -> None:
        if self.discarding:
            return
        if not self.received:
            self.seconds = 0
        self.received += len(data)
        try:
            self.parser.feed_data(data)
            if self.received:
                self._check_unfinished()
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._reject(cause if isinstance(cause, ApiError) else ApiError(400, "invalid_http", f"Bad HTTP: {error}."))
        except ApiError as error:
            self._reject(error)
        if self.waiting:  # back to back after this round of reads, requests find the CPU's caches warm
            self.call_soon(self._start_next)

    def on_headers_complete(self) -> None:
        target, raw, parser = b"".join(self.target), self.raw_headers, self.parser
        if self.received > MAX_HEAD_BYTES and len(target) + sum(map(len, (*raw, *raw.values()))) > MAX_HEAD_BYTES:
            raise _head_too_large()
        headers = {name.lower(): value for name, value in raw.items()}
        path, _, query = target.partition(b"?")
        self.arriving = Request(
            self, self.transport, parser.get_method(), path, query, headers, parser.should_keep_alive()
        )

    def on_message_complete(self) -> None:
        request = self.arriving
        if request:
            request.body = b"".join(self.parts)
            self.waiting.append(request)
        self.arriving = None
        self.received = self.body_limit = self.joined = 0
        self.parts.clear()
        self.target.clear()
        self.raw_headers.clear()

    def _check_unfinished(self) -> None:
        request = self.arriving
        if request is None:
            if self.received > MAX_HEAD_BYTES:
                raise _head_too_large()
            return
        if not self.body_limit:
            self.body_limit = self.handler.screen(request)
            if float(request.headers.get(b"content-length", 0)) > self.body_limit:
                raise too_large(self.body_limit)
            if request.headers.get(b"expect", b"").lower() == b"100-continue" and not (self.active or self.waiting):
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self.received > self.body_limit + MAX_HEAD_BYTES:
            raise too_large(self.body_limit)
        if len(self.parts) > self.joined + MAX_PARTS:  # tiny chunks would cost far more memory than their bytes
            self.parts[self.joined :] = [b"".join(self.parts[self.joined :])]
            self.joined += 1

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every request, and the parser then skips the body: parse it again without."""
        request = self.waiting.pop()
        if request.headers.pop(b"upgrade", None) is None:
            self._reject(ApiError(405, "method_not_allowed", "This is not a proxy."))
            return
        lines = b"".join(b"%b: %b\r\n" % header for header in request.headers.items())
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(
            b"%b %b?%b HTTP/1.1\r\n%b\r\n%b" % (request.method, request.path, request.query, lines, rest)
        )

    def _reject(self, error: ApiError) -> None:
        """Nothing after a request that we could not or would not read can be trusted, so the connection ends."""
        self.discarding, self.seconds = True, 0
        request, self.arriving = self.arriving or Request(self, self.transport, b"GET", b"", b"", {}, False), None
        self.parts.clear()
        if last := self.waiting[-1] if self.waiting else self.active:
            last.keep_alive = False
        else:
            request.keep_alive = False
            self.handler.refuse(request, error)

    def _start_next(self) -> None:
        if not self.waiting or self.transport.is_closing():
            return
        if self.active or self.slow:
            self.transport.pause_reading()
            return
        self.active = request = self.waiting.popleft()
        try:
            self.handler.handle(request)
        except Exception:
            log.exception("a request could not be handled")
            self.transport.abort()

    def answered(self, request: Request) -> None:
        self.active = request.listener = None
        if not self.received:
            self.seconds = 0
        if self.transport.is_closing():
            return
        if request.keep_alive:
            if self.waiting:
                if len(self.waiting) == 1:
                    self.transport.resume_reading()
                self.call_soon(self._start_next)
        elif self.discarding and self.transport.can_write_eof():
            self.transport.write_eof()
        else:
            self.transport.close()

    def speaks_http_10(self) -> bool:
        return self.parser.get_http_version() == "1.0"

    def pause_writing(self) -> None:
        self._set_slow(True)

    def resume_writing(self) -> None:
        self._set_slow(False)
        if self.waiting and not self.active:
            self.transport.resume_reading()
            self.call_soon(self._start_next)

    def _set_slow(self, slow: bool) -> None:
        self.slow, self.seconds = slow, 0
        if self.active and self.active.listener:
            self.active.listener.client_is_slow(slow)

    def tick(self) -> None:
        """Once a second, which is cheaper than a timer for each request."""
        self.seconds += 1
        if self.slow or self.transport.is_closing():
            unread = self.transport.get_write_buffer_size()
            if unread < self.unread:  # slow, but reading
                self.seconds = 0
            self.unread = unread
            if self.seconds > UNREAD_S:
                self.transport.abort()
        elif self.active or self.waiting:
            self.seconds = 0
        elif self.received and not self.discarding:
            if self.seconds > SEND_S + self.received / MIN_BYTES_PER_S:
                self._reject(ApiError(408, "request_timeout", "The request arrived too slowly."))
        elif self.seconds > (LINGER_S if self.discarding else IDLE_S):
            self.transport.close()

    def shutdown(self) -> None:
        """uvicorn is stopping: finish the request in hand, and take no other."""
        if request := self.active or (self.waiting[0] if self.waiting else self.arriving):
            request.keep_alive = False
        else:
            self.transport.close()

    def cut_off(self, error: ApiError) -> None:
        """The time to finish is up."""
        if self.active and self.active.listener:
            self.active.listener.end_with(error)
        self.transport.close()


def too_large(limit: int) -> ApiError:
    return ApiError(413, "request_too_large", f"The request's body is larger than {limit >> 20} MiB.")


def _head_too_large() -> ApiError:
    return ApiError(431, "headers_too_large", f"The request's headers are larger than {MAX_HEAD_BYTES >> 10} KiB.")
