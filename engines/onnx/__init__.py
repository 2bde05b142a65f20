"""An OpenAI-compatible engine on ONNX Runtime, for machines where vLLM cannot run."""
