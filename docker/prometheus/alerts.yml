# Every replica reports each engine and GPU, so those take `max` or `min`. Traffic is each replica's own, and adds up.
groups:
  - name: llm-vendor-gateway
    rules:
      - alert: GatewayDown
        expr: up{job=~"(.*/)?gateway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer scrapes"}
      - alert: GatewayModelDown
        # The queue's series is there even when discovery finds no backend at all.
        expr: max by (model) (gateway_queue_depth) unless max by (model) (gateway_backend_up) == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No backend serves {{ $labels.model }}"}
      - alert: GatewayBackendDown
        expr: min by (model, backend) (gateway_backend_up + gateway_backend_draining) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} of {{ $labels.model }} is down"}
      - alert: GatewayErrors
        expr: >-
          sum by (model) (rate(gateway_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} get a 5xx"}
      - alert: GatewayShedding
        # A key's own limit refuses before a model is counted, so these are refusals for lack of capacity.
        expr: >-
          sum by (model) (rate(gateway_requests_total{status="429", model!=""}[5m]))
          / sum by (model) (rate(gateway_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has no room for {{ $value | humanizePercentage }} of requests"}
      - alert: GatewayBackendFailing
        expr: sum by (model, backend) (increase(gateway_backend_failures_total[10m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} keeps failing requests, though others may rescue them"}
      - alert: GatewaySlowFirstToken
        # Set the threshold to your SLO.
        expr: histogram_quantile(0.95, sum by (model, le) (rate(gateway_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p95 time to first token of {{ $labels.model }} is over 2 s"}
      - alert: GatewayRolledBack
        # It lasts until someone starts the rollout again, or takes it out of the config.
        expr: max by (model) (gateway_rollout_state{state="rolled back"}) == 1
        labels: {severity: warning}
        annotations: {summary: "The rollout of {{ $labels.model }} was rolled back"}
      - alert: GatewayEngineCrashing
        expr: increase(gateway_engine_crashes_total[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "The engine of {{ $labels.backend }} keeps crashing"}
      - alert: GatewayGpuMemoryErrors
        expr: max by (backend, gpu) (increase(gateway_gpu_ecc_uncorrected_total[1h])) > 0
        labels: {severity: critical}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.backend }} has uncorrected memory errors"}
