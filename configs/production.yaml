# Open to the network, with keys and limits. Set ENGINE_KEY, PRODUCT_KEY and BATCH_KEY first.
server:
  host: 0.0.0.0
  workers: 2
keys:
  - {name: product, key_env: PRODUCT_KEY, priority: 10}
  - {name: batch, key_env: BATCH_KEY, models: [llama], tokens_per_minute: 2000000, max_concurrency: 64}
models:
  llama:
    slo: {ttft_ms: 2000, tpot_ms: 50}
    backends:
      - name: h100
        url: https://gpu-a:8000
        vendor: cuda
        api_key_env: ENGINE_KEY
        gpu_metrics_url: http://gpu-a:9400/metrics
      - name: mi300x
        url: https://gpu-b:8000
        vendor: rocm
        api_key_env: ENGINE_KEY
        gpu_metrics_url: http://gpu-b:5000/metrics
