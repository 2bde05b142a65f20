# For `promtool test rules`.
rule_files: [../../docker/prometheus/alerts.yml]
tests:
  - name: backends and models
    interval: 1m
    input_series:
      - {series: 'gateway_queue_depth{model="served"}', values: 0x10}
      - {series: 'gateway_queue_depth{model="undiscovered"}', values: 0x10}
      - {series: 'gateway_backend_up{model="served", backend="well"}', values: 1x10}
      - {series: 'gateway_backend_draining{model="served", backend="well"}', values: 0x10}
      - {series: 'gateway_backend_up{model="served", backend="drained"}', values: 0x10}
      - {series: 'gateway_backend_draining{model="served", backend="drained"}', values: 1x10}
      - {series: 'gateway_backend_up{model="served", backend="dead"}', values: 0x10}
      - {series: 'gateway_backend_draining{model="served", backend="dead"}', values: 0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: GatewayModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: undiscovered}
            exp_annotations: {summary: No backend serves undiscovered}
      - eval_time: 6m
        alertname: GatewayBackendDown
        exp_alerts:
          - exp_labels: {severity: warning, model: served, backend: dead}
            exp_annotations: {summary: dead of served is down}
  - name: errors count, and a key at its own limit does not
    interval: 1m
    input_series:
      - {series: 'gateway_requests_total{model="m", status="200"}', values: 0+80x20}
      - {series: 'gateway_requests_total{model="m", status="502"}', values: 0+10x20}
      - {series: 'gateway_requests_total{model="m", status="429"}', values: 0+10x20}
      - {series: 'gateway_requests_total{status="429"}', values: 0+500x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: GatewayErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: 10% of requests to m get a 5xx}
      - eval_time: 15m
        alertname: GatewayShedding
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: m has no room for 10% of requests}
  - name: only a rollout that was rolled back
    interval: 1m
    input_series:
      - {series: 'gateway_rollout_state{model="bad", state="rolled back"}', values: 1x2}
      - {series: 'gateway_rollout_state{model="good", state="running"}', values: 1x2}
    alert_rule_test:
      - eval_time: 1m
        alertname: GatewayRolledBack
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: The rollout of bad was rolled back}
