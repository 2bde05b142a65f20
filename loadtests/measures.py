"""The one definition of each per-request measure, for live traffic and load tests alike.

TTFT runs from a request's start to its first output (`engines.protocol.Choice.has_output`), and
end-to-end latency to its last.
"""

from pydantic import BaseModel, ConfigDict, PositiveFloat


def time_per_output_token(first_output: float, last_output: float, output_tokens: int) -> float | None:
    """None, never zero, when the whole answer came at once."""
    if output_tokens < 2 or last_output <= first_output:
        return None
    return (last_output - first_output) / (output_tokens - 1)


class Slo(BaseModel):
    """Latency limits for one request. A failed or refused request never meets them."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None

    def met(self, ttft_s: float | None, tpot_s: float | None) -> bool:
        """A measure that the request does not have is not held against it."""
        slow_start = self.ttft_ms is not None and ttft_s is not None and ttft_s * 1000 > self.ttft_ms
        slow_tokens = self.tpot_ms is not None and tpot_s is not None and tpot_s * 1000 > self.tpot_ms
        return not (slow_start or slow_tokens)
