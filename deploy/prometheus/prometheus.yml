# The first job reads the admin port, which alone has the series of keys. The second reads the main
# port. The alerts and the dashboard expect these job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: prefixgate
    # Put the admin key here, or name its file with `credentials_file`.
    authorization: {credentials: ADMIN_KEY}
    static_configs:
      - targets: ["127.0.0.1:8001"]
  - job_name: prefixgate-replicas
    metrics_path: /metrics/replicas
    static_configs:
      - targets: ["127.0.0.1:8000"]
