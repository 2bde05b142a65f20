"""Prints which of the ONNX engine's providers really load. One that is listed as available may not."""

import json
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from engines.errors import EngineError
from engines.onnx.providers import candidates

providers, broken = [], {}
for provider in candidates("auto", {}, threads=1):
    name = provider.name.removesuffix("ExecutionProvider").lower()
    try:
        provider.probe()
        providers.append(name)
    except EngineError as error:
        broken[name] = str(error)
print(json.dumps({"version": onnxruntime.__version__, "providers": providers, "broken": broken}))
