import typer

from engines.simulated.cli import serve

typer.run(serve)
