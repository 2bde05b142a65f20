"""The state of several hosts' gateways, in Redis or Valkey."""

from collections.abc import Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gateway.state.store import Entry, StoreError

_PREFIX = "llm-vendor-gateway:1:"  # the number is the version of this layout
_SETTINGS, _REVISION, _COUNTERS, _MESSAGES = (_PREFIX + key for key in ("settings", "revision", "counters", "messages"))
_KEPT_MESSAGES = 2000

# The revision is a time and not a count, so that an emptied Redis never repeats one.
_WRITE = """
for i = 1, #ARGV, 3 do
    local old = redis.call('HGET', KEYS[1], ARGV[i])
    if not old or tonumber(string.match(old, '^%S+')) < tonumber(ARGV[i + 1]) then
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1] .. ' ' .. ARGV[i + 2])
    end
end
redis.call('SET', KEYS[2], table.concat(redis.call('TIME'), '.'))
"""
_LEASE = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            self._redis = redis.Redis.from_url(
                url, protocol=2, socket_timeout=1, socket_connect_timeout=1, retry=Retry(NoBackoff(), 0)
            )
        except ValueError as error:
            raise StoreError(f"the Redis URL is not usable: {error}") from None
        self._last_seen: bytes | None = None

    def _run(self, *commands: tuple[Any, ...]) -> Any:
        """All or none of the commands, in one round trip. Returns the last one's reply."""
        batch: Any = self._redis.pipeline()
        for command in commands:
            batch.execute_command(*command)
        try:
            return batch.execute()[-1]
        except redis.RedisError as error:
            self._last_seen = None
            raise StoreError(f"Redis: {error}") from None

    def revision(self) -> object:
        return self._run(("GET", _REVISION))

    def read(self) -> dict[str, Entry]:
        stored = {key.decode(): text.partition(b" ") for key, text in self._run(("HGETALL", _SETTINGS)).items()}
        return {key: Entry(float(stamp), value) for key, (stamp, _, value) in stored.items()}

    def write(self, entries: Mapping[str, Entry]) -> None:
        words = [word for key, entry in entries.items() for word in (key, repr(entry.stamp), entry.value)]
        self._run(("EVAL", _WRITE, 2, _SETTINGS, _REVISION, *words))

    def add(self, amounts: Mapping[str, float]) -> None:
        self._run(*(("HINCRBYFLOAT", _COUNTERS, key, amount) for key, amount in amounts.items()))

    def totals(self) -> dict[str, float]:
        return {key.decode(): float(total) for key, total in self._run(("HGETALL", _COUNTERS)).items()}

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        return bool(self._run(("EVAL", _LEASE, 1, f"{_PREFIX}lease:{name}", holder, round(seconds * 1000))))

    def exchange(self, member: str, message: bytes) -> list[bytes]:
        send = ("XADD", _MESSAGES, "MAXLEN", "~", _KEPT_MESSAGES, "*", "message", message)
        if self._last_seen is None:  # what was said while we were away is stale
            self._last_seen = self._run(send)
            return []
        entries = self._run(send, ("XRANGE", _MESSAGES, b"(" + self._last_seen, "+"))
        self._last_seen = entries[-1][0] if entries else None
        return [fields[b"message"] for _, fields in entries]
