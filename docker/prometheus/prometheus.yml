global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gateway
    authorization: {credentials_file: /run/secrets/api-key}
    static_configs: [{targets: ["gateway:8000"]}]
