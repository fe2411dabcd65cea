{{- if not .Values.existingSecret }}
{{- $name := include "prefixgate.secret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "prefixgate.gatewayLabels" . | nindent 4 }}
data:
  {{- range list "api-key" "engine-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
