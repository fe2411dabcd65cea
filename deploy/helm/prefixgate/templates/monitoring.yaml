{{- $name := include "prefixgate.name" . }}
{{- $labels := merge (include "prefixgate.gatewayLabels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "prefixgate.gatewayLabels" . | nindent 6 }}
  endpoints:
    {{- /* The alerts and the dashboard expect these job names. */}}
    # The Service leaves the admin port out, so that no load balancer opens it.
    - targetPort: admin
      path: /metrics
      interval: 15s
      authorization: {credentials: {name: {{ include "prefixgate.secret" . }}, key: admin-key}}
      relabelings: [{action: replace, targetLabel: job, replacement: prefixgate}]
    - port: http
      path: /metrics/replicas
      interval: 15s
      relabelings: [{action: replace, targetLabel: job, replacement: prefixgate-replicas}]
      {{- if dig "server" "tls_cert" "" $.Values.gateway.settings }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # The certificate does not name the pods' addresses.
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  prefixgate.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
