"""A circuit breaker: opens on failures in a row, and closes by letting more requests in each second."""

FAILURES_TO_OPEN = 3
FIRST_REST_S = 1.0
LONGEST_REST_S = 30.0
CLOSING_S = 4


class Breaker:
    def __init__(self) -> None:
        self.failures = 0  # in a row; the owner zeroes it on a success
        self.cause: str | None = None  # None while closed
        self.certain = False  # opened by a check, and not by requests that may themselves be at fault
        self._rest_s = FIRST_REST_S
        self._rests_until = 0.0
        self._closed_at = float("-inf")

    def record_failure(self, cause: str, now: float) -> None:
        self.failures += 1
        if self.failures >= FAILURES_TO_OPEN and self.cause is None:
            relapsed = now - self._closed_at < LONGEST_REST_S
            self._rest_s = min(2 * self._rest_s, LONGEST_REST_S) if relapsed else FIRST_REST_S
            self.cause, self._rests_until = cause, now + self._rest_s

    def open(self, cause: str) -> None:
        """For a failure that leaves no doubt, and whose end a check can see as surely."""
        self.cause, self.certain = cause, True

    def has_rested(self, now: float) -> bool:
        return now >= self._rests_until

    def close(self, now: float) -> None:
        self.cause, self.certain, self._closed_at = None, False, now
        self.failures = FAILURES_TO_OPEN - 1  # until a request succeeds, one failure opens it again

    def limit(self, now: float) -> int | None:
        """The most requests at once while it closes."""
        since_s = now - self._closed_at
        return 2 << 2 * int(since_s) if since_s < CLOSING_S else None
