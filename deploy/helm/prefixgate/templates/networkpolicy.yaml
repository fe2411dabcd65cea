{{- if .Values.networkPolicy.enabled }}
{{- $pools := include "prefixgate.pools" . | fromJsonArray }}
{{- $ranks := 1 }}
{{- range $pools }}{{ $ranks = max $ranks .ranks }}{{ end }}
# KV events carry prompts and have no authentication, and vLLM's key covers only some of its routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "prefixgate.name" . }}-vllm
  labels: {{- include "prefixgate.engineLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "prefixgate.engineLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "prefixgate.gatewayLabels" . | nindent 14 }}
      ports: [{port: 8000}{{ range until (int (mul 2 $ranks)) }}, {port: {{ add 5557 . }}}{{ end }}]
{{- range $pools }}
{{- if eq (default "" .kvRole) "kv_consumer" }}
{{- $pair := printf "%s\nprefixgate/pair: %q" (include "prefixgate.engineLabels" $) .pair }}
---
# NIXL asks nobody who they are, and UCX picks its own ports. So a model's pods reach only each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .prefillService }}
  labels: {{- $pair | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $pair | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $pair | nindent 14 }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "prefixgate.name" . }}
  labels: {{- include "prefixgate.gatewayLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "prefixgate.gatewayLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}{{ if .Values.monitoring.enabled }}, {port: {{ include "prefixgate.adminPort" . }}}{{ end }}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: {{ include "prefixgate.clusterPort" . }}}]
      from:
        - podSelector:
            matchLabels: {{- include "prefixgate.gatewayLabels" . | nindent 14 }}
{{- end }}
