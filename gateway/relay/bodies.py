"""JSON objects whose values stay the bytes they came as, so that an edit changes nothing else."""

import msgspec
from msgspec import Raw

Fields = dict[str, Raw]

# A repeated or escaped key comes out once and plain, with its last value.
decode_fields = msgspec.json.Decoder(Fields).decode
encode = msgspec.json.Encoder().encode


def raw(value: object) -> Raw:
    return Raw(encode(value))


def opens_with(value: Raw | None, bracket: str) -> bool:
    """Tells a value's type without reading it."""
    return value is not None and memoryview(value)[0] == ord(bracket)


def renamed(reply: bytes | Raw, model: Raw) -> bytes:
    """The Responses and Messages APIs wrap the reply in an event."""
    fields = decode_fields(reply)
    if "model" in fields:
        fields["model"] = model
    for wrapped in "response", "message":
        if wrapped in fields and opens_with(fields[wrapped], "{"):
            fields[wrapped] = Raw(renamed(fields[wrapped], model))
    return encode(fields)
