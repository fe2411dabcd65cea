{{- $notice := include "prefixgate.noticeSeconds" . }}
{{- range include "prefixgate.pools" . | fromJsonArray }}
{{- $labels := printf "%s\nprefixgate/model: %q" (include "prefixgate.engineLabels" $) .id }}
{{- $resources := .resources }}
{{- if .gpus }}
{{- $resources = merge (dict "limits" (dict .gpuResource .gpus)) .resources }}
{{- end }}
{{- /* vLLM can be paused or put to sleep only in its development mode. */}}
{{- $pauses := not (empty (or .settings.control .settings.idle (get .env "VLLM_SERVER_DEV_MODE") (has "--enable-sleep-mode" .args))) }}
{{- $shm := .sharedMemory }}
{{- $ownTiers := regexMatch "(^| )--kv.(transfer.config|offloading.size)" (join " " .args) }}
{{- if .hostCacheGiB }}
{{- $tier := mul .hostCacheGiB 1024 }}
{{- $shm = printf "%dMi" (add $tier (include "prefixgate.mebibytes" .sharedMemory)) }}
{{- $stated := dig "limits" "memory" (dig "requests" "memory" "" $resources) $resources }}
{{- if not $stated }}
{{- $resources = merge (dict "requests" (dict "memory" (printf "%dGi" (add .hostCacheGiB (.memoryGiB | default 16))))) $resources }}
{{- else if le (include "prefixgate.mebibytes" $stated | int64) $tier }}
{{- fail (printf "resources: %v of memory cannot hold the engine of %s and its `hostCacheGiB`." $stated .name) }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .service }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- $scales := and (dig "autoscaling" "with" "" .) (ne (default "" .kvRole) "kv_producer") }}
  {{- if not (or $scales (kindIs "invalid" .replicas)) }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy: {{ ternary (pick .strategy "type") .strategy (eq .strategy.type "Recreate") | toJson }}
  progressDeadlineSeconds: {{ add .startSeconds 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        {{- with .pair }}
        prefixgate/pair: {{ quote . }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would set VLLM_PORT, which vLLM reads as its own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $notice .drainSeconds 15 }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      securityContext: {{ merge (dict) .podSecurityContext (dict "seccompProfile" (dict "type" "RuntimeDefault")) | toJson }}
      {{- with .runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .nodeSelector }}
      affinity: {{ toJson .affinity }}
      tolerations: {{ toJson .tolerations }}
      containers:
        - name: vllm
          image: {{ quote .image }}
          {{- if $ownTiers }}
          # vLLM can leave its host tier in /dev/shm, which outlives the container.
          command: [sh, -c, 'rm -f /dev/shm/vllm_offload_*; exec vllm serve "$@"', sh]
          {{- else }}
          command: [vllm, serve]
          {{- end }}
          args:
            - {{ quote .source }}
            - --host=0.0.0.0
            - --port=8000
            - {{ printf "--served-model-name=%s" .name | quote }}
            - --enable-prompt-tokens-details
            - --enable-scale-out
            {{- if .promptTokenIds }}
            - --enable-prompt-token-ids
            {{- end }}
            {{- if not (has "--disable-log-stats" .args) }}
            - --enable-per-request-metrics
            {{- end }}
            - --shutdown-timeout={{ int .drainSeconds }}
            # Each rank adds its number to both ports.
            - '--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:{{ add 5557 .ranks }}"}'
            {{- $args := join " " .args }}
            {{- with regexFind "(^| )--(host|port|uds|api.key)[ =]" $args }}
            {{- fail (printf "args: `%s` cannot be used. The chart sets the address and the key." (trim .)) }}
            {{- end }}
            {{- $stages := regexFind "(^| )(-pp|--pipeline.parallel.size)[ =][0-9]+" $args | regexFind "[0-9]+" | default 1 | mul .ranks }}
            {{- if mod .gpus $stages }}
            {{- fail (printf "gpus: the ranks and stages in the `args` of %s need a multiple of %d." .name $stages) }}
            {{- end }}
            {{- if and (gt (int .gpus) (int $stages)) (not (regexMatch "(^| )(-tp|--tensor.parallel.size)" $args)) }}
            - --tensor-parallel-size={{ div .gpus $stages }}
            {{- end }}
            {{- if and .kvRole (not $ownTiers) }}
            - {{ printf "--kv-transfer-config=%s" (include "prefixgate.transferConfig" .) | quote }}
            {{- else if and .hostCacheGiB (not $ownTiers) }}
            - --kv-offloading-size={{ divf .hostCacheGiB .ranks }}
            {{- end }}
            {{- if .settings.tokens_only }}
            - --tokens-only
            {{- end }}
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: {{ include "prefixgate.secret" $ }}, key: engine-key}}
            {{- if .kvRole }}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            {{- $env := dict "HOME" "/home/vllm" "VLLM_HTTP_TIMEOUT_KEEP_ALIVE" "120" "VLLM_ENGINE_READY_TIMEOUT_S" (int .startSeconds) }}
            {{- include "prefixgate.env" (list $ (mergeOverwrite $env .env)) | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: {{ add 5557 .ranks }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div .startSeconds 5 }}
          # Lenient, since a busy engine answers late, and the gateways make their own checks.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: {{ .livenessPath | default (ternary "/health" "/health_generate?timeout_s=20" $pauses) | quote }}, port: http}
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 5
          # After SIGTERM, vLLM answers new requests with an empty 200, so none may be on its way.
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote $notice }}]}}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shm, mountPath: /dev/shm}
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if .cacheClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote .cacheClaim }}}}
        {{- else }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $shm }}}}
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .service }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .service }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
