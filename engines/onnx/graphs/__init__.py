"""ONNX graphs written straight from safetensors checkpoints, since the usual exporters need torch."""
