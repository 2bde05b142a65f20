"""Decides when and where each job of one model runs."""

from collections.abc import Sequence

from engines.load import EngineLoad
from engines.protocol import Usage
from gateway.routing.job import Job, Refusal, Replica
from gateway.routing.settings import RoutingSettings
from loadtests.measures import Slo


class Scheduler:
    def __init__(self) -> None:
        self.replicas: Sequence[Replica] = ()
        self.queued = 0

    def configure(self, replicas: Sequence[Replica], settings: RoutingSettings, slo: Slo | None, now: float) -> None:
        """At start and on every reload. Jobs on a replica that has left still finish here."""
        self.replicas = replicas

    def replicas_changed(self, now: float) -> None:
        """The owner has changed an attribute of a replica."""

    def submit(self, job: Job, now: float) -> None:
        """Start, queue or refuse the job. A finished job may be submitted again."""
        able = [replica for replica in self.replicas if replica.lacks.isdisjoint(job.needs)]
        ready = [job.only] if job.only else [r for r in able if r.available and r not in job.avoid]
        if not ready:
            job.refuse(Refusal.NO_BACKEND if able else Refusal.UNSUPPORTED, 1.0, now)
            return
        job.replica = replica = min(ready, key=lambda r: (r.fallback, r.arm != job.arm, r.in_flight))
        replica.in_flight += 1
        job.start(replica, now)

    def first_output(self, job: Job, now: float) -> None:
        """A streamed job's prefill is over."""

    def finish(self, job: Job, usage: Usage | None, now: float) -> None:
        """Any ending, queued or started; safe to repeat. `usage` is given when a replica answered in full."""
        if job.replica:
            job.replica.in_flight -= 1
            job.replica = None

    def observe(self, replica: Replica, load: EngineLoad, now: float) -> None:
        """About once a second, for engines that have metrics."""

    def tick(self, now: float) -> None:
        """Every 50 ms."""

    def news(self, now: float) -> bytes:
        """What other gateway processes need to know: our load, and the prefixes placed since the last call."""
        return b""

    def hear(self, member: str, news: bytes | None, now: float) -> None:
        """Another process's `news`, or None when that process has gone."""
