from typing import NoReturn

import typer


def fail(message: object, code: int = 1) -> NoReturn:
    """End the command with its cause in plain words, and no traceback."""
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)
