# Two simulated engines: vLLM's protocol and timing, and no model. Their figures say nothing of any vendor.
models:
  llama:
    backends:
      - {name: fast, engine: simulated, arm: fast}
      - {name: slow, engine: simulated, arm: slow, args: [--slowdown, 2]}
