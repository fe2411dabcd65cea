groups:
  - name: prefixgate
    rules:
      - alert: PrefixgateDown
        expr: up{job="prefixgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the gateway.
          description: "Check its process and its log."

      - alert: PrefixgateModelUnavailable
        expr: prefixgate_model_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model has no ready replica.
          description: "`prefixgate status` gives each replica's problem."

      - alert: PrefixgateReplicaFailed
        expr: prefixgate_replica_state{state="failed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica has failed, and has not come back.
          description: "`prefixgate status` gives its problem."

      - alert: PrefixgateReplicaRestarting
        expr: increase(prefixgate_replica_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: A replica keeps restarting.
          description: "Read its log in `health.log_dir`."

      - alert: PrefixgateHighErrorRate
        expr: |
          sum by (model) (rate(prefixgate_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(prefixgate_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of a model's requests fail with 5xx.
          description: "The token log's warnings give the causes."

      - alert: PrefixgateLongQueueWait
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(prefixgate_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of a model's requests wait more than 10 s for a replica.
          description: "Add replicas, or limit the keys' rates."

      - alert: PrefixgateTargetsMissed
        expr: |
          sum by (model) (rate(prefixgate_requests_late_total[10m]))
            / sum by (model) (rate(prefixgate_requests_late_total[10m])
              + rate(prefixgate_requests_in_time_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under 90% of a model's requests are in time.
          description: "Add replicas, or set the model's `targets` to what its users need."

      - alert: PrefixgateCacheMissesUnexpected
        expr: |
          sum by (model) (rate(prefixgate_cache_prediction_error_ratio_sum[10m]))
            / sum by (model) (rate(prefixgate_cache_prediction_error_ratio_count[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The engines' caches do not hold what the gateway expects.
          description: "Run `prefixgate report` and `prefixgate doctor`."

      - alert: PrefixgateSettingsRefused
        expr: prefixgate_settings_in_force == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The settings file is not the one in force.
          description: "`prefixgate status` says why. Correct it before the next restart."

      - alert: PrefixgateTokenLogDropping
        expr: increase(prefixgate_token_log_dropped_records_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The token log is losing records.
          description: "Check its disk, or lower `token_log.sample`."

      - alert: PrefixgateEventLoopLagging
        expr: histogram_quantile(0.9, rate(prefixgate_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gateway is short of CPU, which delays every stream.
          description: "Give it a core of its own."
