"""What the gateway processes that share a fleet tell each other."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import msgspec

from gateway.routing.lane import Lane
from gateway.routing.prefixes import PrefixIndex

FORMAT = 1
MAX_PLACEMENTS = 256  # in one message
SILENCE_S = 5.0  # after which a peer's load no longer counts

Placement = tuple[str, Sequence[int], int, float]  # replica, keys, the prompt's bytes, and those that were cached


class Share(msgspec.Struct, array_like=True):
    """One process's part of a replica's load."""

    jobs: int
    context: float
    tokens: float  # prefill sent since the last message
    pairs: float
    spare_s: float  # the prefill that its streams can still bear


class News(msgspec.Struct):
    format: int
    queued: int
    shares: dict[str, Share]
    placements: list[Placement]


class Peers:
    def __init__(self, index: PrefixIndex) -> None:
        self.listening = False
        self.placements: deque[Placement] = deque(maxlen=MAX_PLACEMENTS)
        self._index = index
        self._latest: dict[str, tuple[float, News]] = {}
        self._work_limits_s: dict[str, dict[str, float]] = {}
        self._told: dict[str, tuple[float, float]] = {}  # the prefill that needs no telling

    def tell(self, lanes: Mapping[str, Lane], queued: int) -> bytes:
        shares = {}
        for name, lane in lanes.items():
            tokens, pairs = self._told.get(name, (lane.tokens, lane.pairs))
            if lane.replica.in_flight or lane.tokens != tokens:
                context = lane.context - lane.peer_context - lane.outsider_context
                spare_s = lane.own_work_limit_s - lane.work_s
                shares[name] = Share(lane.replica.in_flight, context, lane.tokens - tokens, lane.pairs - pairs, spare_s)
        self._told = {name: (lane.tokens, lane.pairs) for name, lane in lanes.items()}
        news = News(FORMAT, queued, shares, list(self.placements))
        self.placements.clear()
        self.listening = True
        return msgspec.msgpack.encode(news)

    def hear(self, member: str, message: bytes | None, lanes: Mapping[str, Lane], now: float) -> None:
        news = _decode(message)
        if news is None:
            self._latest.pop(member, None)
            self._work_limits_s.pop(member, None)
        else:
            self._latest[member] = now, news
            self._work_limits_s[member] = limits = {}
            for name, share in news.shares.items():
                if lane := lanes.get(name):
                    tokens, pairs = self._told.get(name, (lane.tokens, lane.pairs))
                    self._told[name] = tokens + share.tokens, pairs + share.pairs
                    lane.add_prefill(share.tokens, share.pairs, now)
                    limits[name] = lane.work_s + share.spare_s
            for name, keys, size, cached in news.placements:
                if lane := lanes.get(name):
                    self._index.place(keys, self._index.trail(keys), size, lane, cached)
        for name, lane in lanes.items():
            self._add_up(name, lane)

    def expire(self, lanes: Mapping[str, Lane], now: float) -> None:
        for member in [member for member, (heard_at, _) in self._latest.items() if now - heard_at > SILENCE_S]:
            self.hear(member, None, lanes, now)

    def _add_up(self, name: str, lane: Lane) -> None:
        # A peer with a queue keeps its part of a limit, or a busier process would take every slot that frees.
        part = (lane.replica.limit or 0) // (len(self._latest) + 1)
        jobs = claims = 0
        context = 0.0
        for _, news in self._latest.values():
            share = news.shares.get(name, _NOTHING)
            jobs += share.jobs
            context += share.context
            claims += max(share.jobs, part if news.queued else 0)
        lane.batch += jobs - lane.peer_jobs
        lane.context += context - lane.peer_context
        lane.peer_jobs, lane.peer_context, lane.peer_claims = jobs, context, claims
        lane.peer_work_limit_s = min(
            (each.get(name, math.inf) for each in self._work_limits_s.values()), default=math.inf
        )
        lane.set_ceiling()


_NOTHING = Share(0, 0.0, 0.0, 0.0, math.inf)


def _decode(message: bytes | None) -> News | None:
    """A peer of another version is as good as gone."""
    try:
        news = msgspec.msgpack.decode(message or b"", type=News)
    except msgspec.DecodeError:
        return None
    return news if news.format == FORMAT else None
