models:
  llama:
    backends:
      - name: rocm
        vendor: rocm
        url: http://vllm-rocm:8000
        gpu_metrics_url: http://exporter-rocm:5000/metrics
        gpus: [0]
