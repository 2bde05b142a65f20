"""Calls whose body is a multipart form, as audio uploads are."""

import re
from contextlib import suppress
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value

import msgspec
from msgspec import Raw

from gateway.errors import ApiError
from gateway.relay.bodies import encode
from gateway.relay.call import ENGINE_CONTROLS, Call
from gateway.relay.endpoints import Endpoint

MAX_PARTS = 100
MAX_PART_HEAD_BYTES = 4096
MAX_PARAMETERS = 32  # of a header; reading them takes quadratic time
_BOUNDARY = re.compile(r"[\w'()+,./:=? -]{1,200}", re.ASCII)  # RFC 2046's characters: it goes into a header


class FormCall(Call):
    """The parts pass through as bytes. Ours is the only `model` part that the engine sees."""

    def __init__(self, endpoint: Endpoint, body: bytes, content_type: bytes) -> None:
        header = Message()
        header["content-type"] = content_type.decode("latin-1")
        boundary = _parameter(header, "content-type", "boundary")
        if header.get_content_type() != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
            raise _invalid("it must be multipart/form-data")
        self._delimiter = b"\r\n--" + boundary.encode()
        pieces = body.split(self._delimiter, MAX_PARTS + 1)
        pieces[:1] = (b"\r\n" + pieces[0]).split(self._delimiter)  # the first delimiter may open the body
        if len(pieces) < 2 or not pieces[-1].startswith(b"--"):
            raise _invalid(f"it is cut short, or has more than {MAX_PARTS} parts")
        self._parts: list[bytes] = []
        values: dict[str, object] = {}
        for part in pieces[1:-1]:
            name, start = _name_and_start(part)
            if name == "model":
                values[name] = part[start : start + 1024].decode(errors="replace")
            elif name not in ENGINE_CONTROLS:
                self._parts.append(part)
        super().__init__(endpoint, encode(values))
        self.content_type = b'content-type: multipart/form-data; boundary="%b"\r\n' % boundary.encode()

    def body_for(self, served_name: Raw) -> bytes:
        name = msgspec.json.decode(served_name, type=str).encode()
        model = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + name
        return self._delimiter.join((self._delimiter[2:] + model, *self._parts, b"--\r\n"))


def _name_and_start(part: bytes) -> tuple[str, int]:
    head_end = part.find(b"\r\n\r\n", 0, MAX_PART_HEAD_BYTES)
    if head_end < 0:
        raise _invalid("a part has no headers")
    headers = BytesHeaderParser().parsebytes(part[:head_end].lstrip())
    return _parameter(headers, "content-disposition", "name"), head_end + 4


def _parameter(headers: Message, header: str, name: str) -> str:
    if str(headers[header]).count(";") <= MAX_PARAMETERS:
        with suppress(TypeError, ValueError):
            return collapse_rfc2231_value(headers.get_param(name, "", header))
    raise _invalid(f"a {header} header is malformed")


def _invalid(problem: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The request's body cannot be read: {problem}.")
