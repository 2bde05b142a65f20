"""`gateway engine`: one engine on its own."""

import typer

from engines.onnx import cli as onnx
from engines.simulated import cli as simulated

commands = typer.Typer(help="Run one engine on its own.", no_args_is_help=True)
commands.command("onnx")(onnx.serve)
commands.command("simulated")(simulated.serve)
