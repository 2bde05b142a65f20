models:
  llama:
    backends:
      - name: cuda
        vendor: cuda
        url: http://vllm-cuda:8000
        gpu_metrics_url: http://exporter-cuda:9400/metrics
        gpus: [0]
      - name: rocm
        vendor: rocm
        url: http://vllm-rocm:8000
        gpu_metrics_url: http://exporter-rocm:5000/metrics
        gpus: [0]
