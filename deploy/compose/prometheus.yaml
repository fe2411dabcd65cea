global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [/etc/prometheus/rules/alerts.yml]
scrape_configs:
  - job_name: prefixgate
    authorization: {credentials_file: /etc/prometheus/admin_key}
    dns_sd_configs: [{names: [gateway], type: A, port: 8001}]
  - job_name: prefixgate-replicas
    metrics_path: /metrics/replicas
    dns_sd_configs: [{names: [gateway], type: A, port: 8000}]
