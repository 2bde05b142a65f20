"""Fast-changing facts that processes tell each other: load, spent limits, experiment figures."""

import asyncio
import secrets
from collections.abc import Callable
from time import monotonic

import msgspec

from gateway.state.store import Channel

ROUND_S = 0.1
GONE_S = 2.0
KEPT_ROUNDS = 5  # news for a channel that is away goes stale

Tell = Callable[[float], bytes]  # given the time; empty when there is nothing to say
Hear = Callable[[str, bytes | None, float], None]  # a member, what it said or None once it has gone, and the time


class _Message(msgspec.Struct, array_like=True):
    member: str
    host: str
    topics: dict[str, bytes]


class Gossip:
    def __init__(self, host: str) -> None:
        self.host = host  # shared by the workers of one gateway
        self.member = secrets.token_hex(6)
        self.peers: dict[str, float] = {}  # when each was last heard
        self._topics: dict[str, tuple[Tell, Hear]] = {}
        self._outboxes: dict[Channel, asyncio.Queue[bytes]] = {}

    def join(self, topic: str, tell: Tell, hear: Hear) -> None:
        """`tell` is called once a round, and never in a gateway that has no peers by its config."""
        self._topics[topic] = (tell, hear)

    def connect(self, channel: Channel) -> None:
        self._outboxes[channel] = asyncio.Queue(KEPT_ROUNDS)

    def speak(self) -> None:
        now = monotonic()
        topics = {topic: news for topic, (tell, _) in self._topics.items() if (news := tell(now))}
        message = msgspec.msgpack.encode(_Message(self.member, self.host, topics))
        for outbox in self._outboxes.values():
            if outbox.full():
                outbox.get_nowait()
            outbox.put_nowait(message)
        for member in [member for member, heard_at in self.peers.items() if now - heard_at > GONE_S]:
            del self.peers[member]
            for _, hear in self._topics.values():
                hear(member, None, now)

    async def exchange(self, channel: Channel, own_host: bool) -> None:
        """One round. Workers of one host hear each other through their hub alone, so that they do not need Redis."""
        ours = await self._outboxes[channel].get()
        for data in await asyncio.to_thread(channel.exchange, self.member, ours):
            message = msgspec.msgpack.decode(data, type=_Message)
            if (message.host == self.host) == own_host:
                self._hear(message, monotonic())

    def _hear(self, message: _Message, now: float) -> None:
        self.peers[message.member] = now
        for topic, news in message.topics.items():
            if topic in self._topics:
                self._topics[topic][1](message.member, news, now)
