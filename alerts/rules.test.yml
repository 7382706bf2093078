rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'tokio_shaper_granted_tokens_total{limiter="api"}', values: 0+600x30 }
      - { series: 'tokio_shaper_refused_tokens_total{limiter="api"}', values: 0+100x30 }
      - { series: 'tokio_shaper_granted_tokens_total{limiter="calm"}', values: 0+600x30 }
      - { series: 'tokio_shaper_refused_tokens_total{limiter="calm"}', values: 0+10x30 }
      - { series: tokio_shaper_last_reload_successful, values: 1+0x9 0+0x20 }
      - { series: 'tokio_shaper_redis_up{store="main"}', values: 1+0x9 0+0x20 }
      - { series: 'tokio_shaper_overflowed_calls_total{limiter="client"}', values: 0+0x9 0+5x20 }
      - { series: 'tokio_shaper_redis_failures_total{store="main"}', values: 0+0x9 0+5x20 }
      - { series: 'tokio_shaper_redis_up{store="partial"}', values: 1+0x30 }
      - { series: 'tokio_shaper_redis_failures_total{store="partial"}', values: 0+0x9 0+5x20 }
      - { series: 'tokio_shaper_redis_overloaded_total{store="main"}', values: 0+0x9 0+5x20 }
    alert_rule_test:
      - { eval_time: 8m, alertname: ShaperRedisErrors }
      - { eval_time: 8m, alertname: ShaperRedisBacklog }
      - eval_time: 20m
        alertname: ShaperRedisErrors
        exp_alerts:
          - exp_labels: { severity: critical, store: partial }
            exp_annotations: { summary: "partial is returning errors for some keys, for example because they hold another type" }
      - eval_time: 20m
        alertname: ShaperRedisBacklog
        exp_alerts:
          - exp_labels: { severity: warning, store: main }
            exp_annotations: { summary: "Calls to main are rejected, because they arrive faster than they can be sent" }
      - { eval_time: 8m, alertname: ShaperSustainedRefusals }
      - { eval_time: 8m, alertname: ShaperReloadFailed }
      - { eval_time: 8m, alertname: ShaperRedisDown }
      - { eval_time: 8m, alertname: ShaperKeyCapReached }
      - eval_time: 20m
        alertname: ShaperSustainedRefusals
        exp_alerts:
          - exp_labels: { severity: warning, limiter: api }
            exp_annotations: { summary: api has denied over 10% of requested tokens for 10 minutes }
      - eval_time: 20m
        alertname: ShaperReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The latest limits configuration was rejected, and the previous one remains active" }
      - eval_time: 20m
        alertname: ShaperRedisDown
        exp_alerts:
          - exp_labels: { severity: critical, store: main }
            exp_annotations: { summary: "main cannot decide calls, and limiters are using their outage policies" }
      - eval_time: 20m
        alertname: ShaperKeyCapReached
        exp_alerts:
          - exp_labels: { severity: warning, limiter: client }
            exp_annotations: { summary: "client has reached max_keys, and new keys evict existing ones" }
