# Put your gateway's main port in both jobs. The alerts and the dashboard expect these job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: prefixgate
    static_configs:
      - targets: ["127.0.0.1:8000"]
  - job_name: prefixgate-replicas
    metrics_path: /metrics/replicas
    static_configs:
      - targets: ["127.0.0.1:8000"]
