# vLLM on this machine's GPUs, NVIDIA or AMD. `gateway serve --config FILE --dry-run` prints the commands.
models:
  llama:
    backends:
      - {name: small, engine: vllm, model: meta-llama/Llama-3.1-8B-Instruct, gpus: [0, 1], replicas: 2}
  llama-70b:
    backends:
      - name: large
        engine: vllm
        model: meta-llama/Llama-3.3-70B-Instruct
        gpus: [4, 5, 6, 7]
        args: [--max-model-len, 32768]
