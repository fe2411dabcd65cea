apiVersion: 1
providers:
  - {name: prefixgate, type: file, options: {path: /etc/grafana/dashboards}}
