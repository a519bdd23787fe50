# Every selector names the job, which the chart narrows to its release.
#
# With several gateways: each counts only its own traffic, so that is summed. Each reports the same
# backends, engine figures and replicas wanted, so those take max or min.
groups:
  - name: weir.records
    rules:
      - record: route_outcome:weir_requests:increase5m
        expr: sum by (namespace, job, route, outcome) (increase(weir_requests_total{job="weir"}[5m]))
      - record: route:weir_requests_abandoned:increase5m
        expr: sum by (namespace, job, route) (increase(weir_requests_abandoned_total{job="weir"}[5m]))
      # What Weir was asked to serve. Clients' own mistakes and quotas would dilute the shares.
      - record: route:weir_requests_offered:increase5m
        expr: |
          sum without (outcome) (
            route_outcome:weir_requests:increase5m{job="weir",
              outcome=~"completed|queue_full|queue_timeout|overloaded|backend_failed|backend_timeout|no_backend"}
            or route:weir_requests_abandoned:increase5m{job="weir"}
          )
      # Here and below, fewer than five requests are no evidence: a quiet route pages nobody.
      - record: route:weir_requests_shed:ratio5m
        expr: |
          (sum without (outcome) (route_outcome:weir_requests:increase5m{job="weir",
            outcome=~"queue_full|queue_timeout|overloaded"}) >= 5)
          / route:weir_requests_offered:increase5m{job="weir"}
      - record: route:weir_requests_abandoned:ratio5m
        expr: |
          (route:weir_requests_abandoned:increase5m{job="weir"} >= 5)
          / route:weir_requests_offered:increase5m{job="weir"}

  # The shares of 1%, 5% and 10% are those of the dashboard's diagnosis.
  - name: weir.traffic
    rules:
      - alert: WeirShedding
        expr: route:weir_requests_shed:ratio5m{job="weir"} > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Route {{ $labels.route }} is shedding {{ $value | humanizePercentage }} of its requests.
          runbook_url: docs/runbook.md#weirshedding
      - alert: WeirSheddingHeavily
        expr: route:weir_requests_shed:ratio5m{job="weir"} > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Route {{ $labels.route }} is shedding {{ $value | humanizePercentage }} of its requests.
          runbook_url: docs/runbook.md#weirsheddingheavily
      - alert: WeirClientsGivingUp
        expr: route:weir_requests_abandoned:ratio5m{job="weir"} > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: On route {{ $labels.route }}, {{ $value | humanizePercentage }} of clients give up waiting.
          runbook_url: docs/runbook.md#weirclientsgivingup
      - alert: WeirManyClientsGivingUp
        expr: route:weir_requests_abandoned:ratio5m{job="weir"} > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: On route {{ $labels.route }}, {{ $value | humanizePercentage }} of clients give up waiting.
          runbook_url: docs/runbook.md#weirmanyclientsgivingup
      - alert: WeirTargetsMissed
        expr: |
          (
            sum without (outcome) (route_outcome:weir_requests:increase5m{job="weir", outcome="completed"})
            - sum by (namespace, job, route) (increase(weir_requests_in_target_total{job="weir"}[5m]))
            >= 5
          )
          / sum without (outcome) (route_outcome:weir_requests:increase5m{job="weir", outcome="completed"})
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On route {{ $labels.route }}, {{ $value | humanizePercentage }} of answers miss their targets.
          runbook_url: docs/runbook.md#weirtargetsmissed
      # Longer than the window, so that the streams lost with one replica do not page.
      - alert: WeirRequestsFailing
        expr: |
          (sum without (outcome) (route_outcome:weir_requests:increase5m{job="weir",
            outcome=~"backend_failed|backend_timeout|no_backend"}) >= 5)
          / route:weir_requests_offered:increase5m{job="weir"}
          > 0.01
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests fail on route {{ or $labels.route "(none)" }}.'
          runbook_url: docs/runbook.md#weirrequestsfailing
      - alert: WeirTenantOverQuota
        expr: |
          (sum by (namespace, job, tenant) (increase(weir_tenant_requests_over_quota_total{job="weir"}[5m])) >= 5)
          / sum by (namespace, job, tenant) (increase(weir_tenant_requests_total{job="weir"}[5m]))
          > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Tenant {{ $labels.tenant }} has {{ $value | humanizePercentage }} of its requests over quota.
          runbook_url: docs/runbook.md#weirtenantoverquota

  - name: weir.backends
    rules:
      # Min: a gateway that is cut off from a pool is still ready, and fails its share of requests.
      # Only a pool that scales to zero ever wants no replica, and it is given time to start one.
      - alert: WeirPoolDown
        expr: |
          min by (namespace, job, pool) (weir_pool_backends_available{job="weir"}) == 0
          unless max by (namespace, job, pool) (weir_pool_routes{job="weir"}) == 0
          unless max by (namespace, job, pool) (min_over_time(weir_pool_replicas_wanted{job="weir"}[15m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no backend in service.
          runbook_url: docs/runbook.md#weirpooldown
      # A backend that is down or drained has an alert of its own, and is not cured by a new one.
      # A pool that is run with one replica has no spare by design, so only its load counts.
      - alert: WeirPoolNeedsReplicas
        expr: |
          max by (namespace, job, pool) (weir_pool_replicas_wanted{job="weir"})
          - max by (namespace, job, pool) (weir_pool_backends{job="weir"})
          > 0
          unless max by (namespace, job, pool) (weir_pool_routes{job="weir"}) == 0
          unless (
            max by (namespace, job, pool) (weir_pool_backends{job="weir"}) == 1
            and max by (namespace, job, pool) (avg_over_time(weir_pool_backends{job="weir"}[1d])) < 1.5
            and max by (namespace, job, pool) (weir_pool_replicas_wanted{job="weir"})
            - on (namespace, job) group_left max by (namespace, job) (weir_autoscaling_spare_replicas{job="weir"}) <= 1
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is short of replicas, by {{ $value }}.
          runbook_url: docs/runbook.md#weirpoolneedsreplicas
      - alert: WeirBackendDown
        expr: |
          min by (namespace, job, pool, backend) (weir_backend_available{job="weir"}) == 0
          unless max by (namespace, job, pool, backend) (weir_backend_draining{job="weir"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} of pool {{ $labels.pool }} is not healthy.
          runbook_url: docs/runbook.md#weirbackenddown
      - alert: WeirBackendFlapping
        expr: max by (namespace, job, pool, backend) (increase(weir_backend_ejections_total{job="weir"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} was ejected {{ printf "%.0f" $value }} times in half an hour.
          runbook_url: docs/runbook.md#weirbackendflapping
      - alert: WeirBackendLeftDrained
        expr: max by (namespace, job, pool, backend) (weir_backend_draining{job="weir"}) == 1
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Backend {{ $labels.backend }} has been drained for over two hours.
          runbook_url: docs/runbook.md#weirbackendleftdrained
      - alert: WeirBackendPreempting
        expr: max by (namespace, job, pool, backend) (increase(weir_backend_engine_preemptions_total{job="weir"}[5m])) >= 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} keeps preempting sequences for lack of KV cache.
          runbook_url: docs/runbook.md#weirbackendpreempting
      # Each gateway knows what its own turns had prefilled again. A quarter is as in the diagnosis.
      - alert: WeirCacheThrashing
        expr: |
          avg by (namespace, job, pool) (
            sum by (namespace, job, pool, backend) (avg_over_time(weir_backend_recompute_ratio{job="weir"}[5m]))
          ) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} spends {{ $value | humanizePercentage }} of its time prefilling evicted history again.
          runbook_url: docs/runbook.md#weircachethrashing
      - alert: WeirBackendMetricsStale
        expr: |
          max by (namespace, job, pool, backend) (
            weir_backend_metrics_stale{job="weir"} and weir_backend_available{job="weir"} == 1
          ) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} serves, but its metrics cannot be read or believed.
          runbook_url: docs/runbook.md#weirbackendmetricsstale
      - alert: WeirDiscoveryFailing
        expr: max by (namespace, job) (weir_discovery_sources_failing{job="weir"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pool's backends cannot be discovered, so its last known backends are in use.
          runbook_url: docs/runbook.md#weirdiscoveryfailing

  - name: weir.gateways
    rules:
      - alert: WeirDown
        expr: absent(weir_build_info{job="weir"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped.
          runbook_url: docs/runbook.md#weirdown
      - alert: WeirGatewayDown
        expr: up{job="weir"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} cannot be scraped.
          runbook_url: docs/runbook.md#weirgatewaydown
      # From 0.8 the gateway holds requests back. Unlike the process's CPU, the busy ratio allows for
      # a CPU limit. Lag without work comes from a crowded node.
      - alert: WeirGatewayBusy
        expr: |
          avg_over_time(weir_event_loop_busy_ratio{job="weir"}[5m]) > 0.7
          or avg_over_time(weir_event_loop_lag_seconds{job="weir"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} is short of CPU.
          runbook_url: docs/runbook.md#weirgatewaybusy
      - alert: WeirGatewayOverloaded
        expr: max without (kind, subject) (weir_notice{job="weir", kind="gateway_lag"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} holds requests back for lack of CPU. More replicas will not help.
          runbook_url: docs/runbook.md#weirgatewayoverloaded
      - alert: WeirRedisLost
        expr: min by (namespace, job) (weir_redis_connected{job="weir"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot use Redis, and is keeping to its last known share.
          runbook_url: docs/runbook.md#weirredislost
      # A gateway without Redis has no weir_gateways, and knows of one.
      - alert: WeirGatewaysNotSharing
        expr: |
          count by (namespace, job) (weir_build_info{job="weir"})
          > min by (namespace, job) (
            weir_gateways{job="weir"} or ignoring (version) weir_build_info{job="weir"}
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} gateways are running, but not all know of each other.'
          runbook_url: docs/runbook.md#weirgatewaysnotsharing
      - alert: WeirConfigRefused
        expr: min by (namespace, job) (weir_config_last_reload_successful{job="weir"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The configuration on disk was refused. A gateway that restarts now may not start.
          runbook_url: docs/runbook.md#weirconfigrefused
      - alert: WeirRestartNeeded
        expr: max by (namespace, job) (weir_config_restart_needed{job="weir"}) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A changed setting is waiting for a restart.
          runbook_url: docs/runbook.md#weirrestartneeded
      - alert: WeirNotice
        expr: max by (namespace, job, kind, subject) (weir_notice{job="weir", kind!="gateway_lag"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Admission reports {{ $labels.kind }} for {{ $labels.subject }}.
          runbook_url: docs/runbook.md#weirnotice
