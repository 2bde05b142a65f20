apiVersion: 1
providers:
  - {name: llm-vendor-gateway, type: file, options: {path: /etc/grafana/dashboards}}
