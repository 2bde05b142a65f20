"""A run on a terminal. Names and messages come from servers, so none is read as markup."""

import io
import re

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from loadtests.reports import prose, tables
from loadtests.results import Run

UNLIMITED_WIDTH = 240


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="backslashreplace")  # a server's message may not fit the locale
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
    console.print(printable(prose.title(run)), style="bold")
    console.print(printable(f"Workload: {prose.describe_workload(run)}"))
    if slo := prose.describe_slo(run):
        console.print(f"SLO: {slo}")
    if run.simulated:
        console.print(prose.SIMULATED, style="yellow")
    for table in tables.result_tables(run):
        print_table(console, table)
    for heading, lines, style in ("Notes", run.notes, ""), ("Risks", run.risks, "yellow"):
        if lines:
            console.print(f"\n{heading}", style="bold")
            console.print("\n".join(f"- {printable(line)}" for line in lines), style=style)
    if run.verdict:
        console.print(f"\n{printable(run.verdict.sentence)}", style="bold")
