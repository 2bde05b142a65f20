# For the Prometheus Operator. Each replica is scraped on its own, ready or not.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: gateway, namespace: llm}
spec:
  selector: {matchLabels: {app: gateway}}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization: {credentials: {name: gateway, key: METRICS_KEY}}
