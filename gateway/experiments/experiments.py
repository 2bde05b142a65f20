"""Every model's experiment, and its hooks in a request's life."""

from typing import TYPE_CHECKING

from gateway.fleet.fleet import Fleet
from gateway.state.shared import Shared

if TYPE_CHECKING:
    from gateway.relay.exchange import Exchange


class Experiments:
    def __init__(self, fleet: Fleet, shared: Shared) -> None:
        self._fleet, self._shared = fleet, shared

    def configure(self) -> None:
        """The fleet has taken a new config."""

    def assign(self, exchange: "Exchange") -> None:
        """Set `exchange.arm`, when its model has a split."""

    def record(self, exchange: "Exchange") -> None:
        """The exchange is settled."""

    async def run(self) -> None:
        """Background jobs."""
