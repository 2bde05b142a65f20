"""Decides when and where each job of one model runs."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import count

from engines.load import EngineLoad
from engines.protocol import Usage
from gateway.routing.admission import Admission, Verdict
from gateway.routing.job import Job, Refusal, Replica
from gateway.routing.lane import Lane
from gateway.routing.peers import Peers
from gateway.routing.policies import Offer, preference, price
from gateway.routing.pools import SHORTLIST, Pool, find_pool, shortlist
from gateway.routing.prefixes import Holders, PrefixIndex, cached_shares, prefix_keys
from gateway.routing.settings import RoutingSettings
from gateway.routing.traffic import MEDIA_TOKENS, Traffic
from gateway.routing.waiting import Waiting
from loadtests.measures import Slo

TIMED_PER_S = 100  # jobs, over the whole fleet
SURVEYED_PER_TICK = 32  # lanes
PROBE_S, PROBE_JOBS = 5.0, 32  # a lane left idle for both gets the next job
MAX_PASSED = 8  # waiting jobs that a later one may pass
RETRY_S = 1.0
SMALL_FIRST = 20.0


class Scheduler:
    def __init__(self) -> None:
        self.replicas: Sequence[Replica] = ()
        self._lanes: dict[Replica, Lane] = {}
        self._named: dict[str, Lane] = {}
        self._rota: deque[Lane] = deque()
        self._numbers = count()
        self._pools: dict[tuple[str | None, frozenset[str]], Pool] = {}
        self._index = PrefixIndex()
        self._peers = Peers(self._index)
        self._traffic = Traffic()
        self._waiting = Waiting()
        self._turn = 0
        self.configure((), RoutingSettings(), None, 0.0)

    @property
    def queued(self) -> int:
        return len(self._waiting.jobs)

    def configure(self, replicas: Sequence[Replica], settings: RoutingSettings, slo: Slo | None, now: float) -> None:
        """At start and on every reload. Jobs on a replica that has left still finish here."""
        self.replicas = replicas
        self._settings = settings
        self._preference = preference(settings.policy)
        self._admission = Admission(slo, patient=self._preference is None)
        self._lanes = {each: self._lanes.get(each) or Lane(each, next(self._numbers), now) for each in replicas}
        self._named = {replica.name: lane for replica, lane in self._lanes.items()}
        self._rota = deque(self._lanes.values())
        self._size_caches()
        self.replicas_changed(now)

    def replicas_changed(self, now: float) -> None:
        """The owner has changed an attribute of a replica."""
        self._pools.clear()
        for lane in self._rota:
            lane.set_ceiling()
        self._drain(now)

    def submit(self, job: Job, now: float) -> None:
        """Start, queue or refuse the job. A finished job may be submitted again."""
        traffic, prompt, limit = self._traffic, job.prompt, job.max_tokens
        job._arrived_at = now
        job._size = size = len(prompt)
        job._keys = prefix_keys(prompt, job.cache_scope)
        job._tokens = size * traffic.per_byte
        job._output = limit if limit and 0 < limit < traffic.usual_output else traffic.usual_output
        if "media" in job.needs:
            job._tokens = min(job._tokens, traffic.usual_prompt + MEDIA_TOKENS)
        if job.only:
            lane = self._lanes.get(job.only) or Lane(job.only, next(self._numbers), now)
            trail = self._index.trail(job._keys)
            self._start(job, self._offers(job, [lane], trail, now)[0], trail, now)
        elif self._waiting.jobs or (outcome := self._place(job, now)) is Verdict.WAIT:
            self._enqueue(job, now)
        elif outcome:
            self._refuse(job, outcome, now)

    def first_output(self, job: Job, now: float) -> None:
        """A streamed job's prefill is over."""
        lane = job._lane
        if lane is None or job not in lane.prefilling:
            return
        del lane.prefilling[job]
        lane.streams[job] = None
        lane.measured = False
        lane.free_at = now + lane.work_s - job._ticket_s  # engines prefill in order of arrival
        job._first_at = now
        if job._timed:
            since, sent = job._timed
            lane.learn(since, sent._replace(at=now), 1, 0)
            job._timed = lane.snapshot(now, 0.0)._replace(tokens=sent.tokens, pairs=sent.pairs), sent
        if self._waiting.jobs:
            self._drain(now)

    def finish(self, job: Job, usage: Usage | None, now: float) -> None:
        """Any ending, queued or started; safe to repeat. `usage` is given when a replica answered in full."""
        lane = job._lane
        if lane is None:
            if job in self._waiting.jobs:
                self._waiting.remove(job)
            return
        job._lane = job.replica = None
        if job in lane.streams:
            del lane.streams[job]
            decoded = True
        else:
            lane.prefilling.pop(job, None)
            decoded = False
            if (free_at := now + lane.work_s - job._ticket_s) < lane.free_at and usage:
                lane.free_at = free_at
        if job._timed:
            if usage:
                self._learn(job, lane, usage, decoded, now)
            job._timed = None
        lane.replica.in_flight -= 1
        lane.batch -= 1.0
        lane.context -= job._tokens + 0.5 * job._output
        lane.measured = False
        if not lane.batch:
            lane.free_at, lane.context = now, 0.0
        if self._waiting.jobs:
            self._drain(now)

    def observe(self, replica: Replica, load: EngineLoad, now: float) -> None:
        """About once a second, for engines that have metrics."""
        if lane := self._lanes.get(replica):
            lane.observe(load, self._traffic.usual_prompt, now)
            lane.capacity = (lane.kv_tokens or self._settings.kv_tokens) / self._traffic.per_byte

    def tick(self, now: float) -> None:
        """Every 50 ms."""
        for _ in range(min(len(self._rota), SURVEYED_PER_TICK)):
            self._rota.rotate()
            self._survey(self._rota[0], now)
        self._size_caches()
        self._peers.expire(self._named, now)
        for job in [job for job in self._waiting.jobs if now - job._arrived_at > self._patience_s(job)]:
            self._leave_queue(job, self._place(job, now), now)
        self._drain(now)

    def news(self, now: float) -> bytes:
        """What other gateway processes need to know: our load, and the prefixes placed since the last call."""
        return self._peers.tell(self._named, self.queued)

    def hear(self, member: str, news: bytes | None, now: float) -> None:
        """Another process's `news`, or None when that process has gone."""
        self._peers.hear(member, news, self._named, now)

    def describe(self, replica: Replica) -> dict[str, float]:
        """What has been learned of a replica; nothing until it has answered."""
        lane = self._lanes.get(replica)
        if lane is None or not lane.speed.samples:
            return {}
        return {
            "prefill_tokens_per_s": 1 / (lane.token_s + lane.pair_s * 1024),  # of a 2,048-token prompt
            "decode_step_ms": lane.step_time() * 1000,
            "overhead_ms": lane.request_s * 1000,
            "prefill_share": lane.utilization,
            "other_clients": lane.outsiders,
            "samples": lane.speed.samples,
        }

    def _place(self, job: Job, now: float) -> Verdict | Refusal | None:
        """Start the job, or say why not."""
        tokens = job._tokens + (job.max_tokens or 0)
        pool = self._pools.get((job.arm, job.needs))
        if pool is None or tokens > pool.suits or job.avoid:
            found = find_pool(job, list(self._lanes.values()), tokens, self._settings.overflow_to_fallback)
            if isinstance(found, Refusal):
                return found
            pool = found
            if tokens <= pool.suits and not job.avoid:
                self._pools[job.arm, job.needs] = pool
        trail = self._index.trail(job._keys)
        lanes, judge = pool.lanes, self._admission.judge
        choice: Offer | Verdict = Verdict.WAIT
        if len(lanes) >= 2 * SHORTLIST and not self._preference:
            choice = judge(job, self._offers(job, shortlist(lanes, trail, self._turn), trail, now), now)
        if isinstance(choice, Verdict):
            choice = judge(job, self._offers(job, lanes, trail, now), now)
        if isinstance(choice, Verdict):
            spare = judge(job, self._offers(job, pool.overflow, trail, now), now) if pool.overflow else choice
            if isinstance(spare, Verdict):
                return choice
            choice = spare
        self._start(job, choice, trail, now)
        return None

    def _offers(self, job: Job, lanes: list[Lane], trail: list[Holders], now: float) -> list[Offer]:
        offers = price(job, lanes, cached_shares(trail, job._size, lanes) if trail else {}, now)
        if self._preference:
            offers.sort(key=self._preference)
        return offers

    def _start(self, job: Job, offer: Offer, trail: list[Holders], now: float) -> None:
        _, _, lane, _, cached = offer
        tokens, replica = job._tokens, lane.replica
        self._turn = lane.turn = self._turn + 1
        replica.in_flight += 1
        lane.batch += 1.0
        lane.context += tokens + 0.5 * job._output
        since = lane.snapshot(now, lane.backlog_s(now)) if now >= lane.sample_at else None
        fresh = tokens - tokens * cached
        lane.add_prefill(fresh, fresh * (tokens - 0.5 * fresh), now)
        if since:
            job._timed = since, lane.snapshot(now, 0.0)
            lane.sample_at = now + len(self._rota) / TIMED_PER_S
            lane.weight = lane.weight or 1.0
        job._ticket_s = lane.work_s
        if job.streaming:
            job._started_at, job._due_at = now, lane.free_at
            lane.prefilling[job] = None
            if self._admission.guarding:
                self._admission.guard(lane, job, now)
        if job._keys:
            self._index.place(job._keys, trail, job._size, lane, cached * job._size)
            if self._peers.listening:
                self._peers.placements.append((replica.name, job._keys, job._size, cached * job._size))
        job._lane, job.replica = lane, replica
        job.start(replica, now)

    def _enqueue(self, job: Job, now: float) -> None:
        waiting, lanes = self._waiting, list(self._lanes.values())
        cached = cached_shares(self._index.trail(job._keys), job._size, lanes)
        job._work_s = lanes[0].work_for(job, max(cached.values(), default=0.0))  # any one lane serves as the measure
        waiting.add(job, SMALL_FIRST if self._admission.guarding else 0.0)
        line = waiting.jobs[job]
        self._drain(now)
        if job in waiting.jobs and now - line.lost_at < self._admission.hold_s and job._work_s >= line.lost_work_s:
            waiting.remove(job)  # one like it has just waited in vain
            self._refuse(job, Verdict.LATE, now)
        if self.queued > self._settings.max_queued and not (last := waiting.least_deserving()).admitted:
            waiting.remove(last)
            self._refuse(last, Refusal.QUEUE_FULL, now)

    def _drain(self, now: float) -> None:
        passed: Counter[object] = Counter()
        for job in self._waiting:
            kind = job.arm, job.needs
            if passed[kind] >= MAX_PASSED and kind in self._pools:
                continue
            if (outcome := self._place(job, now)) is Verdict.WAIT:
                passed[kind] += 1
            else:
                self._leave_queue(job, outcome, now)

    def _leave_queue(self, job: Job, outcome: Verdict | Refusal | None, now: float) -> None:
        line = self._waiting.jobs[job]
        self._waiting.remove(job, served=not outcome)
        if outcome is Verdict.LATE and now - job._arrived_at > self._admission.hold_s:
            line.lost_at, line.lost_work_s = now, job._work_s
        if outcome:
            self._refuse(job, outcome, now)

    def _refuse(self, job: Job, cause: Verdict | Refusal, now: float) -> None:
        if isinstance(cause, Verdict):
            cause = Refusal.OVER_SLO if self._admission.guarding and not job.admitted else Refusal.QUEUE_FULL
        job.refuse(cause, RETRY_S, now)

    def _patience_s(self, job: Job) -> float:
        return min(self._settings.max_wait_s, math.inf if job.admitted else self._admission.ttft_s)

    def _learn(self, job: Job, lane: Lane, usage: Usage, decoded: bool, now: float) -> None:
        assert job._timed
        self._traffic.learn(job, usage)
        output = min(usage.tokens_out, job.max_tokens or math.inf)
        since, _ = job._timed
        until = lane.snapshot(now, min(lane.backlog_s(now), lane.work_s - job._ticket_s))
        if not decoded:
            lane.learn(since, until, 1, max(output, 1))
        elif output > 4 and job.chunks > 2:
            lane.learn(since, until, 0, output - 1)
            lane.chunk_tokens += 0.2 * (output / job.chunks - lane.chunk_tokens)

    def _survey(self, lane: Lane, now: float) -> None:
        lane.survey(self._admission.hold_s, now)
        if self._admission.guarding:
            self._admission.measure(lane, now)
        if lane.speed.sampled_at == -math.inf:  # hope for the best, so that it gets tried
            known = [other.speed.rates for other in self._rota if other.speed.samples]
            lane.adopt(min(known, key=lambda rates: rates.step, default=lane.speed.rates))
        if not lane.batch and now - lane.sample_at > PROBE_S and self._turn - lane.turn > PROBE_JOBS:
            lane.weight, lane.trusted = 0.0, False

    def _size_caches(self) -> None:
        for lane in self._rota:
            lane.capacity = (lane.kv_tokens or self._settings.kv_tokens) / self._traffic.per_byte
        self._index.fit(sum(lane.capacity for lane in self._rota))
