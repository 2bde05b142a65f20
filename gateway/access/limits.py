"""Rate limits and the retry budget. They take the time as an argument, and do no I/O."""

OVERSHOOT = 0.05  # of a limit: the most that processes may spend past it before they hear of each other


class UndecidedError(Exception):
    """Whether the limit has room depends on what other processes have just spent. Ask again in a round."""


class Bucket:
    """Holds a minute's allowance, and refills evenly."""

    __slots__ = ("_full", "_header", "_level", "_measured_at", "_others", "_per_s", "_told", "_untold", "limit")

    def __init__(self, unit: bytes, limit: int, now: float) -> None:
        self.limit = limit
        self._others = 0  # processes that spend from the same limit
        self._untold = 0.0  # spent here since the last round of gossip
        self._told = (0.0, 0.0)  # and in the two before, which may still be on their way
        self._per_s = limit / 60
        self._level = self._full = float(limit)
        self._measured_at = now
        self._header = b"x-ratelimit-limit-UNIT: %d\r\n" % limit
        self._header += b"x-ratelimit-remaining-UNIT: %d\r\nx-ratelimit-reset-UNIT: %dms\r\n"
        self._header = self._header.replace(b"UNIT", unit)

    def covers(self, amount: float, now: float) -> bool:
        """Refill, and say if there is surely enough. More than the limit needs a full bucket, and leaves a debt."""
        level = self._level + (now - self._measured_at) * self._per_s
        self._level = level = level if level < self._full else self._full
        self._measured_at = now
        return (level >= amount or level == self._full) and not (self._others and self._is_in_doubt(amount))

    def wait_s(self, amount: float, now: float) -> float:
        self.covers(0, now)
        return max(0.0, min(amount, self._full) - self._level) / self._per_s

    def take(self, amount: float) -> bytes:
        """Spend, and say what is left in OpenAI's headers."""
        self._level = level = self._level - amount
        self._untold += amount
        return self._header % (level if level > 0.0 else 0, (self._full - level) / self._per_s * 1000.0)

    def spend(self, amount: float) -> None:
        """A negative amount is a refund."""
        self._level -= amount
        self._untold += amount

    def _is_in_doubt(self, amount: float) -> bool:
        """Whether it would be overdrawn, had each other process just spent as much as this one."""
        unheard = self._untold + sum(self._told)
        return unheard > 0 and self._others * (unheard + amount) > self._level - amount + OVERSHOOT * self.limit

    def tell(self, others: int, now: float) -> tuple[float, float]:
        """Once a round: what was spent since the last, and how far it is from full."""
        self._others, self._told, self._untold = others, (self._untold, self._told[0]), 0.0
        self.covers(0, now)
        return self._told[0], self.limit - self._level

    def spent_elsewhere(self, amount: float, now: float) -> None:
        self.covers(0, now)
        self._level -= amount

    def catch_up(self, lack: float) -> None:
        """Take on what was spent before this process was there to hear of it."""
        self._level = min(self._level, self.limit - lack)


class RetryBudget:
    """Stops retries from multiplying the load on a fleet in which every engine answers with errors.

    Only retries that fail again are charged. So all the requests of one dead engine can move at once.
    """

    SIZE = 10.0
    REFILL_PER_S = 1.0

    def __init__(self) -> None:
        self._empty_at = float("-inf")

    def allows(self, now: float) -> bool:
        return (now - self._empty_at) * self.REFILL_PER_S >= 1

    def charge(self, now: float) -> None:
        self._empty_at = min(now, max(self._empty_at, now - self.SIZE / self.REFILL_PER_S) + 1 / self.REFILL_PER_S)
