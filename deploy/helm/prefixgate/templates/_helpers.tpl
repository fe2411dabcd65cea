{{/* Short enough to leave room for a model's id in a Service's 63 characters. */}}
{{- define "prefixgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-prefixgate" .Release.Name) (contains "prefixgate" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 33 | trimSuffix "-" -}}
{{- end -}}

{{- define "prefixgate.secret" -}}
{{- .Values.existingSecret | default (include "prefixgate.name" .) -}}
{{- end -}}

{{- define "prefixgate.gatewayLabels" -}}
app.kubernetes.io/name: prefixgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: gateway
{{- end -}}

{{- define "prefixgate.engineLabels" -}}
app.kubernetes.io/name: prefixgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: engine
{{- end -}}

{{/* The models as a JSON list, each laid over `engine`, with its `id` and `service`. */}}
{{- define "prefixgate.models" -}}
{{- $models := list -}}
{{- $taken := dict -}}
{{- range $entry := .Values.models -}}
  {{- $slug := regexReplaceAll "[^a-z0-9]+" (base $entry.name | lower) "-" | trunc 24 | trimAll "-" -}}
  {{- $defaults := merge (dict "id" $slug "source" $entry.name "settings" dict) (deepCopy $.Values.engine) -}}
  {{- range $key, $_ := $entry -}}
    {{- if not (or (hasKey $defaults $key) (has $key (list "name" "replicas" "prefill"))) -}}
      {{- fail (printf "models: %s has the unknown key `%s`" $entry.name $key) -}}
    {{- end -}}
  {{- end -}}
  {{- $model := mergeOverwrite $defaults (deepCopy $entry) -}}
  {{- if or (not $model.id) (hasKey $taken $model.id) -}}
    {{- fail (printf "models: give %s an `id` of its own" $entry.name) -}}
  {{- end -}}
  {{- $_ := set $taken $model.id true -}}
  {{- $_ := set $model "service" (printf "%s-vllm-%s" (include "prefixgate.name" $) $model.id) -}}
  {{- $_ := set $model "prefillId" (printf "%s-prefill" (trunc 16 $model.id | trimSuffix "-")) -}}
  {{- $_ := set $model "prefillService" (printf "%s-vllm-%s" (include "prefixgate.name" $) $model.prefillId) -}}
  {{- $models = append $models $model -}}
{{- end -}}
{{- toJson $models -}}
{{- end -}}

{{/* One entry for each Deployment: the models, and their prefill pools. A pair has a `kvRole`. */}}
{{- define "prefixgate.pools" -}}
{{- $pools := list -}}
{{- $taken := dict -}}
{{- range $model := include "prefixgate.models" . | fromJsonArray -}}
  {{- $pools = append $pools $model -}}
  {{- if hasKey $model "prefill" -}}
    {{- range $key, $_ := $model.prefill -}}
      {{- if not (or (hasKey $.Values.engine $key) (eq $key "replicas")) -}}
        {{- fail (printf "models: the `prefill` of %s has the unknown key `%s`" $model.name $key) -}}
      {{- end -}}
    {{- end -}}
    {{- $_ := merge $model (dict "pair" $model.id "kvRole" "kv_consumer") -}}
    {{- $pool := mergeOverwrite (deepCopy $model) (dict "replicas" 1) (deepCopy $model.prefill) -}}
    {{- $_ := set $pool "args" (concat $model.args (default list $model.prefill.args)) -}}
    {{- $_ := mergeOverwrite $pool (dict "id" $model.prefillId "service" $model.prefillService "kvRole" "kv_producer") -}}
    {{- $pools = append $pools $pool -}}
  {{- end -}}
{{- end -}}
{{- range $pools -}}
  {{- if hasKey $taken .id }}{{ fail (printf "models: give %s an `id` of its own" .name) }}{{ end -}}
  {{- $_ := set $taken .id true -}}
  {{- $args := join " " .args -}}
  {{- $_ := set . "ranks" (regexFindAll "(^| )(-dp|--data.parallel.size)[ =][0-9]+" $args -1 | last | default "1" | regexFind "[0-9]+" | int) -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}

{{/* Takes a pool that has a `kvRole`. */}}
{{- define "prefixgate.transferConfig" -}}
{{- $lease := dict "kv_lease_duration" (dig "prefill" "lease_s" 30 .settings | int) -}}
{{- $config := dict "kv_connector" "NixlConnector" "kv_role" .kvRole "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $lease -}}
{{- if not .gpus }}{{ $_ := set $config "kv_buffer_device" "cpu" }}{{ end -}}
{{- if .hostCacheGiB -}}
  {{- $size := dict "cpu_bytes_to_use" (div (mul .hostCacheGiB 1073741824) .ranks) -}}
  {{- $tier := dict "kv_connector" "OffloadingConnector" "kv_role" "kv_both" "kv_connector_extra_config" $size -}}
  {{- $config = dict "kv_connector" "MultiConnector" "kv_role" "kv_both" "kv_load_failure_policy" "recompute" "kv_connector_extra_config" (dict "connectors" (list $config $tier)) -}}
{{- end -}}
{{- toJson $config -}}
{{- end -}}

{{- define "prefixgate.settings" -}}
{{- $models := list -}}
{{- range include "prefixgate.models" . | fromJsonArray -}}
  {{- /* `args` launch nothing here: they tell the gateway how the engines render prompts. */ -}}
  {{- $model := dict "name" .name "source" .source "args" .args "api_key" "${ENGINE_KEY}" -}}
  {{- $_ := set $model "kubernetes" (dict "service" .service "namespace" $.Release.Namespace) -}}
  {{- if hasKey . "prefill" -}}
    {{- $_ := set $model "prefill" (dict "kubernetes" (dict "service" .prefillService "namespace" $.Release.Namespace)) -}}
  {{- end -}}
  {{- $models = append $models (mergeOverwrite $model .settings) -}}
{{- end -}}
{{- $settings := dict "server" (dict "api_keys" (list "${PREFIXGATE_API_KEY}")) -}}
{{- if .Values.monitoring.enabled -}}
  {{- /* Prometheus reads the admin port, which listens beyond loopback only with a key of ours. */ -}}
  {{- $_ := set $settings.server "admin_key" "${PREFIXGATE_ADMIN_KEY}" -}}
{{- end -}}
{{- $_ := mergeOverwrite $settings (deepCopy .Values.gateway.settings) -}}
{{- $_ := mergeOverwrite $settings.server (dict "host" "0.0.0.0" "port" 8000) -}}
{{- $_ := set $settings "models" (concat $models (default list $settings.models)) -}}
{{- $joined := ne (toString .Values.gateway.cluster) "false" -}}
{{- range $settings.models -}}
  {{- if or .replicas (not (or .urls .dns .kubernetes)) }}{{ $joined = false }}{{ end -}}
{{- end -}}
{{- if and $joined (not $settings.cluster) -}}
  {{- /* Neither a client nor an engine knows both keys, and every Secret for the chart has them. */ -}}
  {{- $cluster := dict "key" "${ENGINE_KEY}/${PREFIXGATE_API_KEY}" "kubernetes_lease" (include "prefixgate.name" .) -}}
  {{- $_ := set $cluster "address" (printf "${POD_IP}:%s" (include "prefixgate.clusterPort" .)) -}}
  {{- $_ := set $settings "cluster" $cluster -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* Changes with the settings that a running gateway refuses. All others apply without a restart. */}}
{{- define "prefixgate.fixedSettings" -}}
{{- $settings := include "prefixgate.settings" . | fromYaml -}}
{{- $bare := list -}}
{{- range $settings.models }}{{ if .tokens_only }}{{ $bare = append $bare .name }}{{ end }}{{ end -}}
{{- $routing := pick (default dict $settings.routing) "hashing" "chunk_bytes" "block_tokens" -}}
{{- list $routing (pick $settings.server "admin_port" "tls_cert" "tls_key" "workers" "state_dir") (empty $settings.server.admin_key) $settings.cluster $bare | toJson | sha256sum -}}
{{- end -}}

{{- define "prefixgate.adminPort" -}}
{{- dig "server" "admin_port" 8001 .Values.gateway.settings | int -}}
{{- end -}}

{{- define "prefixgate.gatewayKind" -}}
{{- ternary "StatefulSet" "Deployment" (dig "persistence" "enabled" true .Values.gateway) -}}
{{- end -}}

{{- define "prefixgate.clusterPort" -}}
{{- ternary 8003 8002 (eq (dig "server" "admin_port" 0 .Values.gateway.settings | int) 8002) -}}
{{- end -}}

{{/* A pod that is deleted serves for this long, while those who send to it hear of that. */}}
{{- define "prefixgate.noticeSeconds" }}10{{ end -}}

{{/* Takes a list: the root, and a mapping of the container's own variables. */}}
{{- define "prefixgate.env" -}}
{{- with (first .).Values.hubTokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- range $name, $value := last . }}
- {name: {{ quote $name }}, value: {{ quote $value }}}
{{- end }}
{{- end -}}

{{/* A quantity of memory, such as 8Gi or 500M, in whole MiB. */}}
{{- define "prefixgate.mebibytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit)) 1048576 | ceil | int64 -}}
{{- end -}}
