# Prometheus alert rules for /metrics on weir's HTTP port. They also fit the `spec` of a PrometheusRule.
groups:
  - name: weir
    rules:
      - alert: WeirAbsent
        expr: absent(weir_rules)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No weir is being scraped
          description: If it is down, Envoy limits nothing, or with failure_mode_deny refuses everything.

      - alert: WeirCallsFailing
        expr: >-
          sum by (job) (rate(weir_calls_total{code=~"invalid|unavailable"}[5m]))
          / sum by (job) (rate(weir_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls end in an error"
          description: Envoy lets those requests through, or with failure_mode_deny refuses them.

      - alert: WeirDroppingCalls
        expr: >-
          sum by (job) (rate(weir_dropped_calls_total[5m]))
          / sum by (job) (rate(weir_calls_total[5m])) > 0.001
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Calls are being dropped
          description: >-
            Envoy lets those requests through, or with failure_mode_deny refuses them.
            If the metric's cause is `overload`, add CPU or replicas.

      - alert: WeirOutOfFiles
        expr: sum by (job) (rate(weir_evicted_connections_total[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Idle connections are being closed for want of file descriptors
          description: Find the client that opens them, or raise the limit on open files.

      - alert: WeirSlow
        expr: >-
          1 - sum by (job) (rate(weir_call_duration_seconds_bucket{le="0.02"}[5m]))
          / sum by (job) (rate(weir_call_duration_seconds_count[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls take more than 20 ms"
          description: That is Envoy's default timeout. Look at the store's latency and at CPU throttling.

      - alert: WeirStoreNodeDown
        expr: min by (job, node) (weir_store_node_up) == 0 unless max by (job, node) (weir_store_node_refusing) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The store's node {{ $labels.node }} is unreachable
          description: Its keys are answered by the failure policy. GET /health gives the cause.

      - alert: WeirStoreRefusing
        expr: max by (job, node) (weir_store_node_refusing) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The store's node {{ $labels.node }} answers but refuses to count
          description: No failover will mend that. GET /health gives the server's own words and the way out.

      # A slow store shows here and not in WeirSlow, because weir answers just before Envoy's deadline.
      - alert: WeirAnsweringWithoutStore
        expr: >-
          sum by (job) (rate(weir_policy_decisions_total[5m]))
          / sum by (job) (rate(weir_decisions_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The failure policy is making more than 1% of decisions
          description: The store is failing or slow. Under the policy `local`, each replica admits the whole limit.

      - alert: WeirRulesRefused
        expr: max by (job) (weir_rules_stale) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The newest rules do not load
          description: The last good ones apply, but a replica that restarts has none. The log names the problem.

      - alert: WeirEvictingCounters
        expr: sum by (job) (rate(weir_memory_evictions_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Live counters are being dropped from memory
          description: Their clients start afresh. Raise --max-keys, or use a shared store.
