"""The holder of one key: what it may do, and what it has used."""

import hmac

from gateway.access.limits import Bucket, RetryBudget, UndecidedError
from gateway.config import KeyRights
from gateway.errors import ApiError, retry_after

USAGE = ("requests", "input_tokens", "output_tokens")


class Caller:
    def __init__(self, name: str) -> None:
        self.name = name
        self.requests: Bucket | None = None
        self.tokens: Bucket | None = None
        self.in_flight = 0
        self.in_flight_elsewhere: dict[str, int] = {}
        self.used = [0] * len(USAGE)  # since they were last collected
        self.retry_budget = RetryBudget()

    def grant(self, rights: KeyRights, secret: bytes, own_cache: bool, now: float) -> None:
        """At start and on every change. What was spent of an unchanged limit stays spent."""
        self.rights = rights
        self.models = None if rights.models is None else frozenset(rights.models)
        self.priority = rights.priority
        self.max_concurrency = rights.max_concurrency
        self.tenant_secret = hmac.digest(secret, (rights.tenant or self.name).encode(), "sha256")
        salt = hmac.digest(self.tenant_secret, b"prefix cache", "sha256")[:16]
        self.cache_salt = salt.hex() if own_cache else None
        self.cache_scope = int.from_bytes(salt[:4]) if own_cache else 0
        self.requests = _kept(self.requests, b"requests", rights.requests_per_minute, now)
        self.tokens = _kept(self.tokens, b"tokens", rights.tokens_per_minute, now)

    def may_use(self, names: frozenset[str]) -> bool:
        """`names` are one model's: a key that allows any of them allows all."""
        return self.models is None or not self.models.isdisjoint(names)

    def admit(self, tokens: int, now: float) -> bytes:
        """Reserve one request and an estimate of its tokens. Returns OpenAI's rate-limit headers."""
        request_bucket, token_bucket, most = self.requests, self.tokens, self.max_concurrency
        request_wait_s = request_bucket.wait_s(1, now) if request_bucket else 0
        token_wait_s = token_bucket.wait_s(tokens, now) if token_bucket else 0
        if request_bucket and request_wait_s:
            raise self._over(f"{request_bucket.limit} requests a minute", max(request_wait_s, token_wait_s))
        if token_bucket and token_wait_s:
            raise self._over(f"{token_bucket.limit} tokens a minute", token_wait_s)
        if most and self.in_flight + sum(self.in_flight_elsewhere.values()) >= most:
            raise self._over(f"{most} requests at once", 1)
        if (request_bucket and request_bucket.is_in_doubt(1)) or (token_bucket and token_bucket.is_in_doubt(tokens)):
            raise UndecidedError
        self.in_flight += 1
        if request_bucket:
            request_bucket.spend(1)
        if token_bucket:
            token_bucket.spend(tokens)
        return self._headers() if request_bucket or token_bucket else b""

    def settle(self, reserved: int, tokens_in: int, tokens_out: int) -> None:
        self.in_flight -= 1
        used = self.used
        used[0] += 1
        used[1] += tokens_in
        used[2] += tokens_out
        if self.tokens:
            self.tokens.spend(tokens_in + tokens_out - reserved)

    def _headers(self) -> bytes:
        return (self.requests.headers() if self.requests else b"") + (self.tokens.headers() if self.tokens else b"")

    def _over(self, limit: str, wait_s: float) -> ApiError:
        message = f"This key is limited to {limit}. Try again in {wait_s:.1f} s."
        return ApiError(429, "rate_limit_exceeded", message, headers=self._headers() + retry_after(wait_s))


def _kept(bucket: Bucket | None, unit: bytes, limit: int | None, now: float) -> Bucket | None:
    if limit is None:
        return None
    return bucket if bucket and bucket.limit == limit else Bucket(unit, limit, now)
