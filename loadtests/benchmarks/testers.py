"""`gateway loadtest` beside `vllm bench serve`.

With no --url, both load the stand-in with 500 streams: what a chunk costs each, and how far each is from the truth.
With --url, both measure that engine under the same two loads, and should agree within 5%.
"""

import argparse
import json
import os
import random
import resource
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from loadtests.benchmarks.peers import serving
from loadtests.benchmarks.proxy import standin
from loadtests.reports.tables import Table, figure
from loadtests.reports.terminal import open_console, print_table
from loadtests.workloads.prompts import SALT_WORDS, words

STREAMS, REQUESTS, TOKENS, TOKEN_MS = 500, 3000, 100, 20
AGREEMENT = 0.05
SALT_TOKENS = SALT_WORDS + 3  # what `gateway loadtest` puts before a file's prompts
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Case(NamedTuple):
    requests: int
    input_tokens: int
    output_tokens: int
    concurrency: int | None = None
    rate: float | None = None
    from_file: bool = False  # both tools send like prompts, and the same answer lengths in the same order


class Result(NamedTuple):
    cpu_s: float  # of all its processes
    figures: dict[str, float]


class Testers:
    def __init__(self, url: str, options: argparse.Namespace, folder: Path) -> None:
        self._url, self._options, self._file = url, options, folder / "result.json"
        self._environment = os.environ | QUIET | {"GATEWAY_STATE_DIR": str(folder)}

    def ours(self, case: Case, warmup_s: float = 0) -> Result:
        """With no warm-up the whole run counts, as it does for vLLM."""
        load = f"--concurrency {case.concurrency}" if case.concurrency else f"--rate {case.rate} --arrivals constant"
        shape = f"--requests {case.requests} --input-tokens {case.input_tokens} --output-tokens {case.output_tokens}"
        if case.from_file:
            shape = f"--requests {case.requests} --file {self._prompts(case, case.input_tokens - SALT_TOKENS)}"
        where = ["--backend", f"it={self._url}", "--model", self._options.model, "--json", str(self._file)]
        cpu_s = self._run(sys.executable, *f"-m gateway loadtest {load} {shape} --warmup {warmup_s}".split(), *where)
        found = json.loads(self._file.read_text())["backends"]["it"]
        figures = {f"{at} {name}": found[f"{name}_ms"][at] for name in ("ttft", "tpot", "e2e") for at in ("p50", "p99")}
        figures |= {"requests/s": found["requests_per_s"], "tokens/s": found["output_tokens_per_s"]}
        return _complete(Result(cpu_s, figures), found["errors"])

    def vllm(self, case: Case) -> Result:
        load = (
            f"--max-concurrency {case.concurrency}"
            if case.concurrency
            else f"--request-rate {case.rate} --burstiness inf"
        )
        data = f"random --random-input-len {case.input_tokens} --random-output-len {case.output_tokens}"
        if case.from_file:
            data = f"custom --dataset-path {self._prompts(case, case.input_tokens)} --custom-output-len -1"
            data += " --skip-chat-template --disable-shuffle"
        fixed = (
            "-m vllm.entrypoints.cli.main bench serve --backend openai-chat --endpoint /v1/chat/completions "
            f"--dataset-name {data} --ignore-eos --percentile-metrics ttft,tpot,e2el --metric-percentiles 50,99 "
            f"--disable-tqdm --save-result --seed {secrets.randbelow(2**30)} {load} --num-prompts {case.requests}"
        )
        where = ["--base-url", self._url, "--model", self._options.model, "--tokenizer", self._options.tokenizer]
        cpu_s = self._run(self._options.vllm_python, *fixed.split(), *where, "--result-filename", str(self._file))
        found = json.loads(self._file.read_text())
        names = {"ttft": "ttft", "tpot": "tpot", "e2e": "e2el"}
        figures = {
            f"{at} {ours}": found[f"{at}_{theirs}_ms"] for ours, theirs in names.items() for at in ("p50", "p99")
        }
        figures |= {"requests/s": found["request_throughput"], "tokens/s": found["output_throughput"]}
        return _complete(Result(cpu_s, figures), found["failed"])

    def _prompts(self, case: Case, tokens: int) -> Path:
        """Fresh words, which no cache holds. Equal answer lengths would march in waves that differ from run to run."""
        path, lengths = self._file.with_name("prompts.jsonl"), random.Random(0)
        with path.open("w") as file:
            for _ in range(case.requests):
                output_tokens = round(case.output_tokens * lengths.uniform(0.5, 1.5))
                print(
                    json.dumps({"prompt": words(secrets.token_hex(), tokens), "output_tokens": output_tokens}),
                    file=file,
                )
        return path

    def _run(self, *command: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _complete(result: Result, errors: int) -> Result:
    return sys.exit(f"{errors} requests failed, so the figures cannot be compared") if errors else result


def cost_and_truth(testers: Testers) -> None:
    """A run of one request gives each tool's start-up cost, which is taken off."""
    case, tiny = Case(REQUESTS, 128, TOKENS, concurrency=STREAMS), Case(1, 128, 2, concurrency=1)
    ours, theirs = testers.ours(case), testers.vllm(case)
    costs = ours.cpu_s - testers.ours(tiny).cpu_s, theirs.cpu_s - testers.vllm(tiny).cpu_s
    steady = testers.ours(case, warmup_s=1)
    truth = {"p99 ttft": TOKEN_MS, "p99 tpot": TOKEN_MS, "requests/s": STREAMS / (TOKENS * TOKEN_MS / 1000)}
    rows = [["µs of CPU a chunk", "-", "-", *(figure(cost / (REQUESTS * TOKENS) * 1e6) for cost in costs)]]
    rows += [
        [name, figure(true), *(figure(run.figures[name]) for run in (steady, ours, theirs))]
        for name, true in truth.items()
    ]
    columns = ["", "Truth", "gateway loadtest", "with --warmup 0", "vllm bench serve"]
    print_table(open_console(), Table(f"{STREAMS} streams on the stand-in (times in ms)", columns, rows))


def agreement(testers: Testers, options: argparse.Namespace) -> bool:
    """Medians and rates are judged. The tails of runs this short differ between two runs of one tool.

    At a fixed rate vLLM waits one gap before its first request, which lowers its rates by one part in --requests.
    """
    lengths = options.input_tokens, options.output_tokens
    cases = {
        f"{options.rate:g} requests/s, evenly spaced": Case(options.requests, *lengths, rate=options.rate),
        f"{options.concurrency} streams": Case(options.requests, *lengths, concurrency=options.concurrency),
    }
    testers.ours(Case(options.concurrency, *lengths, concurrency=options.concurrency))  # warms the engine for both
    agreed = True
    for title, case in cases.items():
        theirs, ours = (tool(case._replace(from_file=True)) for tool in (testers.vllm, testers.ours))
        gaps = {name: value / theirs.figures[name] - 1 for name, value in ours.figures.items()}
        agreed &= all(abs(gap) <= AGREEMENT for name, gap in gaps.items() if "p99" not in name)
        rows = [
            [name, figure(ours.figures[name]), figure(theirs.figures[name]), f"{gap:+.1%}"]
            for name, gap in gaps.items()
        ]
        print_table(
            open_console(), Table(f"{title} (times in ms)", ["", "gateway loadtest", "vllm bench serve", "Gap"], rows)
        )
    print(f"\nMedians and rates {'agree' if agreed else 'do NOT all agree'} within {AGREEMENT:.0%}.")
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a model's id")
    parser.add_argument("--url", help="a real engine, without /v1")
    parser.add_argument("--model", default="llama")
    for name, default in {"requests": 192, "concurrency": 32, "input-tokens": 512, "output-tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"with --url (default {default})")
    parser.add_argument("--rate", type=float, default=16, help="with --url (default 16)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.url:
            sys.exit(not agreement(Testers(options.url, options, Path(folder)), options))
        with serving(standin(TOKEN_MS)) as server:
            cost_and_truth(Testers(server.url, options, Path(folder)))


if __name__ == "__main__":
    main()
