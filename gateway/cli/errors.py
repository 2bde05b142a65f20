"""Commands end with a cause in plain words, and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from engines.errors import EngineError
from gateway.errors import SetupError


def fail(message: object, code: int = 1) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)


def warn(*warnings: str) -> None:
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (SetupError, EngineError, OSError) as error:
        fail(error)
