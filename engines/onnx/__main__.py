import typer

from engines.onnx.cli import serve

typer.run(serve)
