"""Prints which of the ONNX engine's providers really load. One that is listed as available may not."""

import json
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnx import TensorProto, helper

from engines.errors import EngineError
from engines.onnx.providers import candidates

x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [8, 8]) for name in "xy")
graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "probe", [x], [y])
model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()

providers, broken = [], {}
for provider in candidates("auto", {}, threads=1):
    name = provider.name.removesuffix("ExecutionProvider").lower()
    try:
        provider.open(model)
        providers.append(name)
    except EngineError as error:
        broken[name] = str(error)
print(json.dumps({"version": onnxruntime.__version__, "providers": providers, "broken": broken}))
