{{- if .Values.networkPolicy.enabled }}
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
      ports: [{port: 8000}, {port: 5557}, {port: 5558}]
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
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: {{ include "prefixgate.clusterPort" . }}}]
      from:
        - podSelector:
            matchLabels: {{- include "prefixgate.gatewayLabels" . | nindent 14 }}
{{- end }}
