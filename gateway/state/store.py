"""What SQLite, Redis and the workers' hub have in common. Their methods block, so call them from a thread."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from gateway.errors import SetupError


class StoreError(SetupError):
    """The store cannot be reached, read or written."""


class Entry(NamedTuple):
    """Of two entries for one key the later stamp wins everywhere, so copies can be merged in any order."""

    stamp: float
    value: bytes  # JSON; null marks a deletion, which must outlive the copies it overrules


class Batch(NamedTuple):
    sender: str
    number: int


class Counters(Protocol):
    def add(self, amounts: Mapping[str, float], batch: Batch | None = None) -> None:
        """A store whose reply can be lost counts a batch once, however often it is sent."""

    def totals(self) -> dict[str, float]: ...


class Store(Counters, Protocol):
    def revision(self) -> object:
        """Differs whenever `read` would."""

    def read(self) -> dict[str, Entry]: ...

    def write(self, entries: Mapping[str, Entry]) -> None:
        """Entries older than the stored ones are dropped."""

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        """Take or extend the lease, unless another holds it."""


class Channel(Protocol):
    def exchange(self, member: str, message: bytes) -> list[bytes]:
        """Send a message to every member, and get all that were sent since this member's last call."""
