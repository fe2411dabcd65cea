# Run with `promtool test rules alerts_test.yml`. Each test has half an hour of health,
# in which nothing may fire, and then half an hour of the fault.
rule_files:
  - alerts.yml

tests:
  - name: PrefixgateDown
    interval: 1m
    input_series:
      - series: 'up{job="prefixgate", instance="g"}'
        values: 1x29 0x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateDown}
      - {eval_time: 29m, alertname: PrefixgateDown}
      - eval_time: 60m
        alertname: PrefixgateDown
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the gateway.
              description: "Check its process and its log."

  - name: PrefixgateModelUnavailable
    interval: 1m
    input_series:
      - series: 'prefixgate_model_ready{job="prefixgate", instance="g", model="m"}'
        values: 1x9 0x2 1x16 0x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateModelUnavailable}
      - {eval_time: 29m, alertname: PrefixgateModelUnavailable}
      - eval_time: 60m
        alertname: PrefixgateModelUnavailable
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, model: m, severity: critical}
            exp_annotations:
              summary: A model has no ready replica.
              description: "`prefixgate status` gives each replica's problem."

  - name: PrefixgateReplicaFailed
    interval: 1m
    input_series:
      - series: 'prefixgate_replica_state{job="prefixgate", instance="g", model="m", replica="r", state="failed"}'
        values: 0x29 1x30
      - series: 'prefixgate_replica_state{job="prefixgate", instance="g", model="m", replica="r", state="stopped"}'
        values: 1x29 0x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateReplicaFailed}
      - {eval_time: 29m, alertname: PrefixgateReplicaFailed}
      - eval_time: 60m
        alertname: PrefixgateReplicaFailed
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, model: m, replica: r, state: failed, severity: warning}
            exp_annotations:
              summary: A replica has failed, and has not come back.
              description: "`prefixgate status` gives its problem."

  - name: PrefixgateReplicaRestarting
    interval: 1m
    input_series:
      - series: 'prefixgate_replica_restarts_total{job="prefixgate", instance="g", model="m", replica="r"}'
        values: 0x19 1x9 1+1x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateReplicaRestarting}
      - {eval_time: 29m, alertname: PrefixgateReplicaRestarting}
      - eval_time: 60m
        alertname: PrefixgateReplicaRestarting
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, model: m, replica: r, severity: warning}
            exp_annotations:
              summary: A replica keeps restarting.
              description: "Read its log in `health.log_dir`."

  - name: PrefixgateHighErrorRate
    interval: 1m
    input_series:
      - series: 'prefixgate_requests_total{job="prefixgate", instance="g", model="m", replica="r", status="200"}'
        values: 0+100x60
      - series: 'prefixgate_requests_total{job="prefixgate", instance="g", model="m", replica="r", status="400"}'
        values: 0+50x60
      - series: 'prefixgate_requests_total{job="prefixgate", instance="g", model="m", replica="r", status="502"}'
        values: 0+1x29 30+50x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateHighErrorRate}
      - {eval_time: 29m, alertname: PrefixgateHighErrorRate}
      - eval_time: 60m
        alertname: PrefixgateHighErrorRate
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: Over 5% of a model's requests fail with 5xx.
              description: "The token log's warnings give the causes."

  - name: PrefixgateLongQueueWait
    interval: 1m
    input_series:
      - series: 'prefixgate_queue_wait_seconds_bucket{job="prefixgate", instance="g", model="m", replica="r", le="10.0"}'
        values: 0+100x29 2950+50x30
      - series: 'prefixgate_queue_wait_seconds_bucket{job="prefixgate", instance="g", model="m", replica="r", le="30.0"}'
        values: 0+100x60
      - series: 'prefixgate_queue_wait_seconds_bucket{job="prefixgate", instance="g", model="m", replica="r", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateLongQueueWait}
      - {eval_time: 29m, alertname: PrefixgateLongQueueWait}
      - eval_time: 60m
        alertname: PrefixgateLongQueueWait
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: Over 5% of a model's requests wait more than 10 s for a replica.
              description: "Add replicas, or limit the keys' rates."

  - name: PrefixgateTargetsMissed
    interval: 1m
    input_series:
      - series: 'prefixgate_requests_in_time_total{job="prefixgate", instance="g", model="m"}'
        values: 0+95x29 2835+80x30
      - series: 'prefixgate_requests_late_total{job="prefixgate", instance="g", model="m"}'
        values: 0+5x29 165+20x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateTargetsMissed}
      - {eval_time: 29m, alertname: PrefixgateTargetsMissed}
      - eval_time: 60m
        alertname: PrefixgateTargetsMissed
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: Under 90% of a model's requests are in time.
              description: "Add replicas, or set the model's `targets` to what its users need."

  - name: PrefixgateCacheMissesUnexpected
    interval: 1m
    input_series:
      - series: 'prefixgate_cache_prediction_error_ratio_sum{job="prefixgate", instance="g", model="m", replica="r"}'
        values: 0+2x29 60+60x30
      - series: 'prefixgate_cache_prediction_error_ratio_count{job="prefixgate", instance="g", model="m", replica="r"}'
        values: 0+100x60
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateCacheMissesUnexpected}
      - {eval_time: 29m, alertname: PrefixgateCacheMissesUnexpected}
      - eval_time: 60m
        alertname: PrefixgateCacheMissesUnexpected
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: The engines' caches do not hold what the gateway expects.
              description: "Run `prefixgate report` and `prefixgate doctor`."

  - name: PrefixgateSettingsRefused
    interval: 1m
    input_series:
      - series: 'prefixgate_settings_in_force{job="prefixgate", instance="g"}'
        values: 1x29 0x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateSettingsRefused}
      - {eval_time: 29m, alertname: PrefixgateSettingsRefused}
      - eval_time: 60m
        alertname: PrefixgateSettingsRefused
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, severity: warning}
            exp_annotations:
              summary: The settings file is not the one in force.
              description: "`prefixgate status` says why. Correct it before the next restart."

  - name: PrefixgateTokenLogDropping
    interval: 1m
    input_series:
      - series: 'prefixgate_token_log_dropped_records_total{job="prefixgate", instance="g"}'
        values: 7x29 7+1x30
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateTokenLogDropping}
      - {eval_time: 29m, alertname: PrefixgateTokenLogDropping}
      - eval_time: 60m
        alertname: PrefixgateTokenLogDropping
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, severity: warning}
            exp_annotations:
              summary: The token log is losing records.
              description: "Check its disk, or lower `token_log.sample`."

  - name: PrefixgateEventLoopLagging
    interval: 1m
    input_series:
      - series: 'prefixgate_event_loop_lag_seconds_bucket{job="prefixgate", instance="g", le="0.1"}'
        values: 0+240x29 7000+40x30
      - series: 'prefixgate_event_loop_lag_seconds_bucket{job="prefixgate", instance="g", le="1.0"}'
        values: 0+240x60
      - series: 'prefixgate_event_loop_lag_seconds_bucket{job="prefixgate", instance="g", le="+Inf"}'
        values: 0+240x60
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixgateEventLoopLagging}
      - {eval_time: 29m, alertname: PrefixgateEventLoopLagging}
      - eval_time: 60m
        alertname: PrefixgateEventLoopLagging
        exp_alerts:
          - exp_labels: {job: prefixgate, instance: g, severity: warning}
            exp_annotations:
              summary: The gateway is short of CPU, which delays every stream.
              description: "Give it a core of its own."
