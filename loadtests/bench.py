"""A run under way: it sends steps, gathers their reports, and keeps the store up to date."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from loadtests.histogram import Histogram
from loadtests.measures import cost_per_million_tokens, joules_per_token
from loadtests.results import Phase, Run, Step, TesterHealth
from loadtests.running.course import Job
from loadtests.running.crew import Crew
from loadtests.running.load import Load
from loadtests.running.messages import LAG_PROBE_S, Report
from loadtests.running.meter import Sample
from loadtests.store import RunStore
from loadtests.tally import Tally
from loadtests.targets import Target
from loadtests.telemetry import Watch
from loadtests.workloads.prompts import Prompts
from loadtests.workloads.rows import Rows

SAVE_EVERY_S = 5.0
MAX_PARTS = 64
UNROUTED = "(none)"  # replies that no backend gave, such as the gateway's own refusals
BUSY_CPU_SHARE = 0.9
HARMLESS_LAG_S = 0.01
HARMLESS_LAG_SHARE = 0.1  # of the TTFT that is being measured
HOPELESS_MISSES = 3  # a trial stops at this many times the misses that it is allowed
OWN_FAULTS = "Too many open files", "Cannot assign requested address"


class Recorder:
    """The reports of one step, from all its processes."""

    def __init__(self, run: Run, target: Target, load: Load, phase: Phase, repeat: int) -> None:
        self.run, self.target, self.load, self.phase, self.repeat = run, target, load, phase, repeat
        self.tally = Tally(run.slo)
        self.watch = Watch()
        self._parts: defaultdict[str, Tally] = defaultdict(lambda: Tally(run.slo))
        self._latest: dict[int, Report] = {}
        self._loop_lag, self._send_lag = Histogram(), Histogram()

    @property
    def window_s(self) -> float:
        windows = [report.window_s for report in self._latest.values()] or [0.0]
        return sum(windows) / len(windows) if self.load.steady else max(windows)

    @property
    def in_flight(self) -> int:
        return sum(report.in_flight for report in self._latest.values())

    @property
    def hopeless(self) -> bool:
        allowed = (1 - self.run.attainment) * (self.load.planned or 0)
        return self.phase == "search" and self.tally.requests - self.tally.met > HOPELESS_MISSES * allowed + 1

    def add(self, report: Report) -> None:
        before = self._latest.get(report.part, Report())
        self._latest[report.part] = report
        self.watch.measuring = report.window_s > before.window_s or not self.load.steady
        if self.watch.measuring or report.window_s:
            for lag_s in report.lags_s:  # a long stall also swallowed the probes that were due during it
                self._loop_lag.add(lag_s - missed * LAG_PROBE_S for missed in range(int(lag_s / LAG_PROBE_S) + 1))
        self._send_lag.add(sample.sent_s - sample.due_s for sample in report.samples if sample.measured)
        for sample in report.samples:
            self.tally.add(sample)
            if self.target.routed and (sample.backend or sample.error):
                name = sample.backend or UNROUTED
                self._parts[name if name in self._parts or len(self._parts) < MAX_PARTS else "(others)"].add(sample)

    def step(self) -> Step:
        window_s, telemetry = self.window_s, self.watch.result()
        summary = self.tally.summary(window_s)
        summary.joules_per_token = joules_per_token(telemetry.power_w, summary.output_tokens_per_s)
        named = self._parts.keys() - {UNROUTED}
        parts = {
            name: tally.summary(window_s) for name, tally in sorted(self._parts.items()) if named and tally.requests
        }
        for name, figures in {self.target.name: summary, **parts}.items():
            price = self.run.targets[name].price_per_hour if name in self.run.targets else None
            figures.cost_per_million_tokens = cost_per_million_tokens(price, figures.output_tokens_per_s)
        finished = all(report.finished for report in self._latest.values())
        return Step(
            backend=self.target.name,
            phase=self.phase,
            load=self.load,
            repeat=self.repeat,
            summary=summary,
            parts=parts,
            strain=self.tally.strain(self.run.attainment) if self.run.slo else None,
            cancelled=0 if finished else self.in_flight,
            timeline=self.tally.timeline(),
            telemetry=telemetry,
            tester=self._health((summary.ttft_ms.p95 or 0) / 1000, list(summary.causes)),
        )

    def _health(self, ttft_s: float, causes: list[str]) -> TesterHealth:
        reports = self._latest.values()
        cpu_share = max((report.cpu_s / max(report.elapsed_s, 1.0) for report in reports), default=0.0)
        lag_s = max(self._loop_lag.quantile(0.99) or 0, self._send_lag.quantile(0.99) or 0)
        if self.phase != "load" and self.run.slo:  # a search asks only on which side of the limit a request falls
            ttft_s = max(ttft_s, (self.run.slo.ttft_ms or 0) / 1000)
        late = lag_s > max(HARMLESS_LAG_S, HARMLESS_LAG_SHARE * ttft_s)
        exhausted = any(fault.lower() in cause.lower() for fault in OWN_FAULTS for cause in causes)
        bottleneck = late or exhausted or cpu_share > BUSY_CPU_SHARE
        return TesterHealth(processes=len(reports), cpu_share=cpu_share, lag_p99_ms=lag_s * 1000, bottleneck=bottleneck)


@dataclass
class Bench:
    run: Run
    targets: list[Target]
    crew: Crew
    store: RunStore
    rows: Rows
    timeout_s: float
    on_progress: Callable[[Recorder], object]
    on_samples: Callable[[Recorder, list[Sample]], object]

    async def step(self, target: Target, load: Load, phase: Phase = "load", repeat: int = 0) -> Step:
        """Every backend's nth step of a phase and repeat has the same prompts, and no other step shares them."""
        run = self.run
        nth = sum((step.backend, step.phase, step.repeat) == (target.name, phase, repeat) for step in run.steps)
        prompts = Prompts(target.facts.model, run.workload, f"{run.salt} {phase} {repeat} {nth}", target.dialect)
        seed = f"{run.seed} {repeat}"
        job = Job(
            address=target.address, prompts=prompts, load=load, rows=self.rows, seed=seed, timeout_s=self.timeout_s
        )
        recorder = Recorder(run, target, load, phase, repeat)
        run.steps.append(recorder.step())
        saved = monotonic()

        def keep() -> None:
            nonlocal saved
            run.steps[-1] = recorder.step()
            self.save()
            saved = monotonic()

        def hear(report: Report) -> bool:
            recorder.add(report)
            self.on_samples(recorder, report.samples)
            self.on_progress(recorder)
            if monotonic() - saved > SAVE_EVERY_S:
                keep()
            return recorder.hopeless

        watching = asyncio.create_task(recorder.watch.follow(target.vitals)) if target.vitals else None
        try:
            await self.crew.run(job, hear)
        finally:
            keep()
            if watching and not watching.cancel():
                watching.result()
        return run.steps[-1]

    def save(self) -> None:
        headlines = self.run.headline_steps().items()
        self.run.backends = {
            name: summary
            for backend, step in headlines
            for name, summary in (step.parts or {backend: step.summary}).items()
        }
        self.store.save(self.run)
