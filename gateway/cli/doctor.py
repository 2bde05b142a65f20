"""`gateway doctor`."""

from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def doctor(json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False) -> None:
    """Check this machine's GPUs, drivers and engines; suggest fixes."""
    from engines.doctor.report import examine

    report = examine()
    typer.echo(report.json() if json else report.text())
    raise typer.Exit(0 if report.ok else 1)
