server:
  redis_url_env: REDIS_URL
keys:
  - {name: prometheus, key_env: METRICS_KEY, models: []}
models:
  llama:
    backends:
      - {name: cuda, vendor: cuda, url: "http://vllm-cuda:8000", discover: true}
      - {name: rocm, vendor: rocm, url: "http://vllm-rocm:8000", discover: true}
