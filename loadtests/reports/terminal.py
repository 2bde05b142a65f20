"""Live progress and the final tables. Names and messages come from servers, so none is read as markup."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable
from rich.text import Text

from loadtests.bench import Recorder
from loadtests.reports import tables
from loadtests.results import Run

UNLIMITED_WIDTH = 240


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    return console


def print_table(console: Console, table: tables.Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, column in enumerate(table.columns):
        drawn.add_column(
            Text(printable(column)), justify="left" if place < table.text_columns else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    console.print(f"\n{printable(table.title)}", style="bold")
    console.print(drawn)
    if table.caption:
        console.print(table.caption, style="dim")


def print_run(console: Console, run: Run) -> None:
    console.print(printable(tables.title(run)), style="bold")
    console.print(printable(f"Workload: {tables.describe_workload(run)}"))
    if slo := tables.describe_slo(run):
        console.print(f"SLO: {slo}")
    if run.simulated:
        console.print(tables.SIMULATED, style="yellow")
    for table in tables.result_tables(run):
        print_table(console, table)
    for heading, lines, style in ("Notes", run.notes, ""), ("Risks", run.risks, "yellow"):
        if lines:
            console.print(f"\n{heading}", style="bold")
            console.print("\n".join(f"- {printable(line)}" for line in lines), style=style)
    if run.verdict:
        console.print(f"\n{printable(run.verdict.sentence)}", style="bold")


@contextmanager
def live_progress() -> Iterator[Callable[[Recorder], None]]:
    """A bar on a terminal; elsewhere, one line as each step starts."""
    console = open_console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[counts]}")
    current = None
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("Preparing", total=None, counts="")

    def show(recorder: Recorder) -> None:
        nonlocal current
        load, tally = recorder.load, recorder.tally
        repeat = f", repeat {recorder.repeat + 1}" * (recorder.phase == "search")
        name = printable(f"{tables.label(recorder.run, recorder.target.name)}: {load}{repeat}")
        if recorder is not current:
            current = recorder
            bar.reset(task, description=name)
            if not console.is_terminal:
                console.print(name)
        done, total = (tally.requests, load.planned) if load.planned else (recorder.window_s, load.duration_s)
        counts = f"{tally.requests:,} done, {tally.errors:,} errors" if recorder.window_s else "warming up"
        bar.update(task, completed=done, total=total, counts=f"{counts}, {recorder.in_flight:,} in flight")

    with bar:
        yield show
