# Two vendors' engines that are already running, and a local spare for when both are down.
models:
  llama:
    aliases: [meta-llama/Llama-3.1-8B-Instruct]
    slo: {ttft_ms: 2000, tpot_ms: 50}
    split: {cuda: 90, rocm: 10}
    backends:
      - {name: h100, url: "http://gpu-a:8000", vendor: cuda, price_per_hour: 2.95}
      - {name: mi300x, url: "http://gpu-b:8000", vendor: rocm, price_per_hour: 1.99}
      - {name: spare, engine: onnx, model: meta-llama/Llama-3.1-8B-Instruct, fallback: true}
