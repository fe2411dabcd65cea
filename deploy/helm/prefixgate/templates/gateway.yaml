{{- $name := include "prefixgate.name" . }}
{{- $labels := include "prefixgate.gatewayLabels" . }}
{{- $gateway := .Values.gateway }}
{{- $notice := include "prefixgate.noticeSeconds" . }}
{{- $settings := include "prefixgate.settings" . | fromYaml }}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty $settings.server.tls_cert)) }}
{{- $kind := include "prefixgate.gatewayKind" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  prefixgate.yaml: | {{- include "prefixgate.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not (kindIs "invalid" $gateway.replicas) }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  {{- if eq $kind "StatefulSet" }}
  serviceName: {{ $name }}
  # A gateway may become ready only with its engines, so none waits for another to start.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with dig "persistence" "storageClass" "" $gateway }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ dig "persistence" "size" "5Gi" $gateway | quote }}}}
  {{- else }}
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  # A gateway may become ready only with its engines.
  progressDeadlineSeconds: {{ add .Values.engine.startSeconds 600 }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/fixed-settings: {{ include "prefixgate.fixedSettings" . | quote }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $notice (dig "health" "drain_timeout_s" 120 $settings | int) 15 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ merge (dict) $gateway.podSecurityContext (dict "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault")) | toJson }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: gateway
          image: {{ quote $gateway.image }}
          args: [serve, /etc/prefixgate/prefixgate.yaml]
          env:
            - name: PREFIXGATE_API_KEY
              valueFrom: {secretKeyRef: {name: {{ include "prefixgate.secret" . }}, key: api-key}}
            - name: ENGINE_KEY
              valueFrom: {secretKeyRef: {name: {{ include "prefixgate.secret" . }}, key: engine-key}}
            {{- if .Values.monitoring.enabled }}
            - name: PREFIXGATE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: {{ include "prefixgate.secret" . }}, key: admin-key}}
            {{- end }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "prefixgate.env" (list . $gateway.env) | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if .Values.monitoring.enabled }}
            - {name: admin, containerPort: {{ include "prefixgate.adminPort" . }}}
            {{- end }}
          # It may have tokenizers to download first.
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: {{ $gateway.readinessPath | default (ternary "/ready" "/health" (eq (len $settings.models) 1)) }}
              port: http
              scheme: {{ $scheme }}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote $notice }}]}}
          resources: {{ toJson $gateway.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder: a subPath would never be updated.
            - {name: settings, mountPath: /etc/prefixgate, readOnly: true}
            - {name: state, mountPath: /var/lib/prefixgate}
            - {name: tmp, mountPath: /tmp}
            {{- range $gateway.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        {{- if eq $kind "Deployment" }}
        - {name: state, emptyDir: {}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- range $gateway.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
