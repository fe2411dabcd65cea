{{- range include "prefixgate.models" . | fromJsonArray }}
{{- if dig "autoscaling" "with" "" . }}
{{- $scaling := .autoscaling }}
{{- if not $.Values.monitoring.enabled }}
{{- fail (printf "autoscaling: the gauge of %s must be scraped, so set `monitoring.enabled`." .name) }}
{{- end }}
{{- if gt (int $scaling.min) (int $scaling.max) }}
{{- fail (printf "autoscaling: the `min` of %s is above its `max`." .name) }}
{{- end }}
{{- /* Every gateway of a cluster gives the same figure, and the others each give their own part. */}}
{{- $settings := include "prefixgate.settings" $ | fromYaml }}
{{- $series := printf "prefixgate_replicas_wanted{namespace=%q,service=%q,model=%q}" $.Release.Namespace (include "prefixgate.name" $) .name }}
{{- $query := printf "%s(%s)" (ternary "sum" "max" (empty $settings.cluster)) $series }}
{{- $slowly := dict "stabilizationWindowSeconds" $scaling.shrinkSeconds "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" 120)) }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" .service }}
---
{{- if eq $scaling.with "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .service }}
  labels: {{- include "prefixgate.engineLabels" $ | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $scaling.min }}
  maxReplicaCount: {{ $scaling.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {{ toJson $slowly }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling: KEDA needs the address in `prometheus`." $scaling.prometheus | quote }}
        query: {{ quote $query }}
        threshold: "1"
        # Without the gauge, the pods stay as they are.
        ignoreNullValues: "false"
{{- else }}
# A model's name is no valid value for a selector, so a rule gives the gauge the Deployment's.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .service }}
  labels: {{ merge (include "prefixgate.engineLabels" $ | fromYaml) $.Values.monitoring.labels | toJson }}
spec:
  groups:
    - name: {{ .service }}
      rules:
        - record: prefixgate_pods_wanted
          expr: {{ quote $query }}
          labels: {namespace: {{ quote $.Release.Namespace }}, deployment: {{ quote .service }}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .service }}
  labels: {{- include "prefixgate.engineLabels" $ | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $scaling.min }}
  maxReplicas: {{ $scaling.max }}
  behavior: {scaleDown: {{ toJson $slowly }}}
  metrics:
    - type: External
      external:
        metric:
          name: prefixgate_pods_wanted
          selector: {matchLabels: {deployment: {{ quote .service }}}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
{{- end }}
