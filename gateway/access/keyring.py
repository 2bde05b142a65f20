"""All API keys, from the config, the environment and the state store, and their use across processes."""

from collections.abc import Iterator
from time import monotonic

import msgspec

from gateway.access.caller import USAGE, Caller
from gateway.access.secrets import digest, secret
from gateway.config import Config, KeyConfig, KeyRights
from gateway.state.settings import Settings
from gateway.state.shared import Shared
from gateway.state.tally import Tally

SECTION = "keys"
KEY_VARIABLE = "GATEWAY_API_KEY"
CATCH_UP_S = 2.0  # from a process's first news of others; later, their levels would undo its refunds

_Spending = tuple[float, float]  # spent since the last message, and what the bucket now lacks
_News = dict[str, tuple[int, _Spending, _Spending]]  # by key: requests in flight, requests, tokens


def known_keys(config: Config, settings: Settings) -> dict[str, KeyConfig]:
    """By digest."""
    keys = [KeyConfig.model_validate(stored) for stored in settings.section(SECTION).values()] + config.keys
    if secret(KEY_VARIABLE):
        keys.insert(0, KeyConfig(name="environment", sha256=digest(secret(KEY_VARIABLE).encode())))
    return {key.sha256 or digest(secret(key.key_env or "").encode()): key for key in keys}


def usage_by_key(totals: dict[str, float]) -> dict[str, dict[str, int]]:
    by_key: dict[str, dict[str, int]] = {}
    for counter, total in totals.items():
        section, _, rest = counter.partition("/")
        if section == "usage":
            name, measure = rest.split("/")
            by_key.setdefault(name, dict.fromkeys(USAGE, 0))[measure] = int(total)
    return by_key


class Keyring:
    def __init__(self, shared: Shared, config: Config) -> None:
        # The brackets keep these two apart from every key's name.
        self.anonymous, self.admin = Caller("(anonymous)"), Caller("(admin)")
        self.by_digest: dict[str, Caller] = {}
        self._by_key: dict[bytes, Caller] = {}  # those that have been seen, to spare each request the hashing
        self.usage = Tally(shared.store, self._collect)
        self._callers: dict[str, Caller] = {}
        self._shared = shared
        self._catch_up_until: float | None = None
        self.configure(config)
        for section in SECTION, "secrets":
            shared.settings.watch(section, lambda: self.configure(self._config))
        shared.gossip.join("limits", self._tell, self._hear)

    def configure(self, config: Config) -> None:
        self._config = config
        keys, now, secret = known_keys(config, self._shared.settings), monotonic(), self._shared.secret
        callers = {name: caller for name, caller in self._callers.items() if caller.in_flight or any(caller.used)}
        for key in keys.values():
            # Keys of one name, such as the old and the new during a rotation, are one caller.
            callers[key.name] = caller = callers.get(key.name) or self._callers.get(key.name) or Caller(key.name)
            caller.grant(key, secret, not config.server.share_prefix_cache, now)
        for caller in self.anonymous, self.admin:
            caller.grant(KeyRights(), secret, own_cache=False, now=now)
            callers[caller.name] = caller
        self._callers = callers
        self._by_key.clear()
        self.by_digest = {key_digest: callers[key.name] for key_digest, key in keys.items()}

    def holder_of(self, key: bytes) -> Caller | None:
        caller = self._by_key.get(key)
        if caller is None and (caller := self.by_digest.get(digest(key))):
            self._by_key[key] = caller
        return caller

    def _collect(self) -> Iterator[tuple[str, float]]:
        for name, caller in self._callers.items():
            if caller.used[0]:
                used, caller.used = caller.used, [0] * len(USAGE)
                yield from ((f"usage/{name}/{measure}", amount) for measure, amount in zip(USAGE, used, strict=True))

    def _tell(self, now: float) -> bytes:
        news: _News = {}
        others = len(self._shared.gossip.peers)
        for name, caller in self._callers.items():
            requests, tokens = (b.tell(others, now) if b else (0.0, 0.0) for b in (caller.requests, caller.tokens))
            if caller.in_flight or any(requests) or any(tokens):
                news[name] = caller.in_flight, requests, tokens
        return msgspec.msgpack.encode(news)

    def _hear(self, member: str, message: bytes | None, now: float) -> None:
        news = msgspec.msgpack.decode(message, type=_News) if message else {}
        self._catch_up_until = self._catch_up_until or now + CATCH_UP_S
        for name, caller in self._callers.items():
            if name not in news:
                caller.in_flight_elsewhere.pop(member, None)
                continue
            caller.in_flight_elsewhere[member], *spendings = news[name]
            for bucket, (spent, lack) in zip((caller.requests, caller.tokens), spendings, strict=True):
                if bucket:
                    bucket.spent_elsewhere(spent, now)
                    if now < self._catch_up_until:
                        bucket.catch_up(lack)
