# A chat model and an embedding model, with no GPU.
models:
  llama:
    backends:
      - {name: chat, engine: onnx, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  minilm:
    backends:
      - {name: embed, engine: onnx, model: sentence-transformers/all-MiniLM-L6-v2}
