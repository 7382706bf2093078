groups:
  - name: tokio-shaper
    rules:
      - alert: ShaperSustainedRefusals
        expr: |
          rate(tokio_shaper_refused_tokens_total[5m])
            > 0.1 * (rate(tokio_shaper_refused_tokens_total[5m]) + rate(tokio_shaper_granted_tokens_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.limiter }} has denied over 10% of requested tokens for 10 minutes"
      - alert: ShaperReloadFailed
        expr: tokio_shaper_last_reload_successful == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The latest limits configuration was rejected, and the previous one remains active
      - alert: ShaperRedisDown
        expr: tokio_shaper_redis_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.store }} cannot decide calls, and limiters are using their outage policies"
      - alert: ShaperRedisErrors
        expr: rate(tokio_shaper_redis_failures_total[2m]) > 0 and tokio_shaper_redis_up == 1
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.store }} is returning errors for some keys, for example because they hold another type"
      - alert: ShaperRedisBacklog
        expr: increase(tokio_shaper_redis_overloaded_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.store }} are rejected, because they arrive faster than they can be sent"
      - alert: ShaperKeyCapReached
        expr: increase(tokio_shaper_overflowed_calls_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.limiter }} has reached max_keys, and new keys evict existing ones"
