"""The `gateway` command. Commands import what they need when they run, so that `--help` is quick."""

import typer

from gateway.cli import demo, doctor, engine, keys, loadtest, serve, split, status, steer

app = typer.Typer(
    help="One OpenAI-compatible endpoint for NVIDIA and AMD GPUs, and a load tester that compares them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in serve, loadtest, status, split, steer, doctor, demo:
    app.add_typer(module.commands)
app.add_typer(engine.commands, name="engine")
app.add_typer(keys.commands, name="keys")
