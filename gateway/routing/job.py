"""A request and a backend, as routing sees them."""

import enum
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.routing.lane import Lane, Snapshot


class Refusal(enum.Enum):
    NO_BACKEND = enum.auto()  # none is available, now or once busy ones have room
    UNSUPPORTED = enum.auto()  # every backend lacks a feature that the request needs
    QUEUE_FULL = enum.auto()
    OVER_SLO = enum.auto()


class Replica:
    """The owner sets every attribute but `in_flight`, and calls `Scheduler.replicas_changed` after."""

    def __init__(self, name: str, arm: str = "", fallback: bool = False, price_per_hour: float | None = None) -> None:
        self.name = name
        self.arm = arm
        self.fallback = fallback
        self.price_per_hour = price_per_hour
        self.available = True  # healthy and not draining
        self.limit: int | None = None  # most requests at once: from the config, or a breaker that is closing
        self.context: int | None = None  # in tokens
        self.lacks: frozenset[str] = frozenset()  # names from engines.protocol.FEATURES
        self.in_flight = 0


class Job:
    """Subclasses say what starting and refusing mean. Class attributes are defaults, to keep creation cheap."""

    prompt = b""  # tools and messages, as raw JSON; the owner may empty it once started
    max_tokens: int | None = None
    streaming = False
    needs: frozenset[str] = frozenset()
    priority = 0  # higher goes first
    tenant = ""  # the unit of fair shares
    cache_scope = 0  # a hash seed: only jobs of one scope share a prefix cache
    arm: str | None = None  # leave this arm only when none of its replicas is available
    only: Replica | None = None  # pinned: this one even if unavailable, and without waiting
    avoid: Collection[Replica] = ()  # already failed this job
    admitted = False  # a retry or a resumed stream: goes first and is never shed for load

    replica: Replica | None = None  # set by the scheduler from `start` until `finish`
    chunks = 0  # output chunks from this replica so far, counted by the owner

    # Routing's own.
    _keys: Sequence[int]
    _size: int  # of the prompt, in bytes
    _tokens: float  # estimates, of the prompt
    _output: float  # of the answer
    _least_output: float  # and of how soon it may end
    _arrived_at: float
    _work_s: float  # the engine time that it needs; known only if it waits
    _lane: "Lane | None" = None
    _started_at: float
    _fresh: float  # the tokens that the lane must prefill
    _ticket_s: float  # the lane's `work_s` with this job's prefill
    _due_at: float  # when that prefill should be over
    _first_at: float
    _timed: "tuple[Snapshot, Snapshot] | None" = None  # the start of a span to learn from, and the lane once sent

    def start(self, replica: Replica, now: float) -> None:
        """Called from any scheduler method. Must not call the scheduler."""
        raise NotImplementedError

    def refuse(self, refusal: Refusal, retry_after_s: float, now: float) -> None:
        """Called from any scheduler method, which has forgotten the job. May call `finish`, and nothing else."""
        raise NotImplementedError
