# For `promtool test rules`. Each case lists every alert that fires, so it also shows which do not.
rule_files: [../../deploy/helm/weir/files/rules.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet of two gateways is quiet
    interval: 1m
    input_series:
      - &a {series: 'weir_build_info{job="weir", instance="a", version="1"}', values: 1x130}
      - &b {series: 'weir_build_info{job="weir", instance="b", version="2"}', values: 1x130}
      - {series: 'weir_gateways{job="weir", instance="a"}', values: 2x130}
      - {series: 'weir_gateways{job="weir", instance="b"}', values: 2x130}
      - {series: 'up{job="weir", instance="a"}', values: 1x130}
      - {series: 'up{job="other", instance="z"}', values: 0x130}
      - {series: 'weir_redis_connected{job="weir", instance="a"}', values: 1x130}
      - {series: 'weir_config_last_reload_successful{job="weir", instance="a"}', values: 1x130}
      - {series: 'weir_config_restart_needed{job="weir", instance="a"}', values: 0x130}
      - {series: 'weir_discovery_sources_failing{job="weir", instance="a"}', values: 0x130}
      - {series: 'weir_event_loop_busy_ratio{job="weir", instance="a"}', values: 0.6x130}
      - {series: 'weir_event_loop_lag_seconds{job="weir", instance="a"}', values: 0.02x130}
      # Neither replicas wanted nor an engine's counters may be summed over gateways.
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="p"}', values: 3x130}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="b", pool="p"}', values: 3x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="p"}', values: 3x130}
      - {series: 'weir_pool_backends_available{job="weir", instance="a", pool="p"}', values: 2x130}
      # A pool that no route sends traffic to is blamed for nothing.
      - {series: 'weir_pool_routes{job="weir", instance="a", pool="standby"}', values: 0x130}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="standby"}', values: 2x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="standby"}', values: 1x130}
      - {series: 'weir_pool_backends_available{job="weir", instance="a", pool="standby"}', values: 0x130}
      # Users who stop an answer that began in time are not lost.
      - {series: 'weir_requests_total{job="weir", instance="a", route="r", outcome="cancelled"}', values: 0+300x130}
      - {series: 'weir_requests_abandoned_total{job="weir", instance="a", route="r"}', values: 0+3x130}
      - {series: 'weir_backend_engine_preemptions_total{job="weir", instance="a", backend="x"}', values: 0+0.7x130}
      - {series: 'weir_backend_engine_preemptions_total{job="weir", instance="b", backend="x"}', values: 0+0.7x130}
      - {series: 'weir_backend_ejections_total{job="weir", instance="a", backend="x"}', values: 0x20 2x110}
      - {series: 'weir_backend_ejections_total{job="weir", instance="b", backend="x"}', values: 0x20 2x110}
      # Gateway b sheds half of the little that it gets, which is 0.5% of the route's traffic.
      - {series: 'weir_requests_total{job="weir", instance="a", route="r", outcome="completed"}', values: 0+990x130}
      - {series: 'weir_requests_total{job="weir", instance="b", route="r", outcome="completed"}', values: 0+5x130}
      - {series: 'weir_requests_total{job="weir", instance="b", route="r", outcome="overloaded"}', values: 0+5x130}
      - {series: 'weir_requests_total{job="weir", instance="a", route="r", outcome="rate_limited"}', values: 0+500x130}
      - {series: 'weir_requests_in_target_total{job="weir", instance="a", route="r"}', values: 0+960x130}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS[40m])', eval_time: 40m, exp_samples: []}

  - name: shedding warns, and heavy shedding pages sooner
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_requests_total{job="weir", route="some", outcome="completed"}', values: 0+97x30}
      - {series: 'weir_requests_total{job="weir", route="some", outcome="queue_timeout"}', values: 0+3x30}
      - {series: 'weir_requests_total{job="weir", route="some", outcome="bad_request"}', values: 0+900x30}
      - {series: 'weir_requests_total{job="weir", route="much", outcome="completed"}', values: 0+80x30}
      - {series: 'weir_requests_total{job="weir", route="much", outcome="overloaded"}', values: 0+10x30}
      - {series: 'weir_requests_total{job="weir", route="much", outcome="queue_full"}', values: 0+10x30}
      - {series: 'weir_requests_total{job="weir", route="quiet", outcome="overloaded"}', values: 0+0.5x30}
    promql_expr_test:
      - expr: &firing count without (job, alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="WeirSheddingHeavily", route="much"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WeirSheddingHeavily", route="much"}', value: 1}
          - {labels: '{alertname="WeirShedding", route="much"}', value: 1}
          - {labels: '{alertname="WeirShedding", route="some"}', value: 1}
    alert_rule_test:
      - alertname: WeirSheddingHeavily
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: weir, route: much, severity: critical}
            exp_annotations:
              summary: Route much is shedding 20% of its requests.
              runbook_url: docs/runbook.md#weirsheddingheavily

  - name: clients that give up waiting are lost requests, even if nothing is shed
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_requests_total{job="weir", route="all", outcome="completed"}', values: 0+2x30}
      - {series: 'weir_requests_total{job="weir", route="all", outcome="cancelled"}', values: 0+198x30}
      - {series: 'weir_requests_abandoned_total{job="weir", route="all"}', values: 0+198x30}
      - {series: 'weir_requests_total{job="weir", route="some", outcome="completed"}', values: 0+97x30}
      - {series: 'weir_requests_abandoned_total{job="weir", route="some"}', values: 0+3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WeirManyClientsGivingUp", route="all"}', value: 1}
          - {labels: '{alertname="WeirClientsGivingUp", route="all"}', value: 1}
          - {labels: '{alertname="WeirClientsGivingUp", route="some"}', value: 1}
    alert_rule_test:
      - alertname: WeirManyClientsGivingUp
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: weir, route: all, severity: critical}
            exp_annotations:
              summary: On route all, 99% of clients give up waiting.
              runbook_url: docs/runbook.md#weirmanyclientsgivingup

  - name: missed targets, lasting failures and quotas fire, but one replica's lost streams do not
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_requests_total{job="weir", route="slow", outcome="completed"}', values: 0+100x30}
      - {series: 'weir_requests_in_target_total{job="weir", route="slow"}', values: 0+90x30}
      - {series: 'weir_requests_total{job="weir", outcome="no_backend"}', values: 0+10x30}
      - {series: 'weir_requests_total{job="weir", route="blip", outcome="backend_failed"}', values: 0x14 100x15}
      - {series: 'weir_tenant_requests_total{job="weir", tenant="t", outcome="completed"}', values: 0+70x30}
      - {series: 'weir_tenant_requests_over_quota_total{job="weir", tenant="t"}', values: 0+30x30} # only observed
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing", route="blip"}[30m])', eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WeirTargetsMissed", route="slow"}', value: 1}
          - {labels: '{alertname="WeirRequestsFailing"}', value: 1}
          - {labels: '{alertname="WeirTenantOverQuota", tenant="t"}', value: 1}

  - name: each fault of a backend fires once, whichever gateways see it
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_pool_backends_available{job="weir", instance="a", pool="cut"}', values: 0x130}
      - {series: 'weir_pool_backends_available{job="weir", instance="b", pool="cut"}', values: 2x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="short"}', values: 2x130}
      - {series: 'weir_pool_backends{job="weir", instance="b", pool="short"}', values: 2x130}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="short"}', values: 3x130}
      - {series: 'weir_backend_available{job="weir", instance="a", backend="dead"}', values: 0x130}
      - {series: 'weir_backend_available{job="weir", instance="b", backend="dead"}', values: 0x130}
      - {series: 'weir_backend_metrics_stale{job="weir", instance="a", backend="dead"}', values: 1x130}
      - {series: 'weir_backend_available{job="weir", instance="a", backend="drained"}', values: 0x130}
      - {series: 'weir_backend_draining{job="weir", instance="a", backend="drained"}', values: 1x130}
      - {series: 'weir_backend_available{job="weir", instance="a", backend="blind"}', values: 1x130}
      - {series: 'weir_backend_metrics_stale{job="weir", instance="a", backend="blind"}', values: 1x130}
      - {series: 'weir_backend_ejections_total{job="weir", instance="a", backend="flaps"}', values: 0+0.2x130}
      - {series: 'weir_backend_engine_preemptions_total{job="weir", instance="a", backend="full"}', values: 0+2x130}
      - {series: 'weir_backend_recompute_ratio{job="weir", instance="a", pool="agents", backend="x"}', values: 0.2x130}
      - {series: 'weir_backend_recompute_ratio{job="weir", instance="b", pool="agents", backend="x"}', values: 0.2x130}
      - {series: 'weir_backend_recompute_ratio{job="weir", instance="a", pool="calm", backend="y"}', values: 0.2x130}
      - {series: 'weir_backend_recompute_ratio{job="weir", instance="a", pool="calm", backend="z"}', values: 0.2x130}
      - {series: 'weir_discovery_sources_failing{job="weir", instance="a"}', values: 1x130}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="WeirPoolDown", pool="cut"}', value: 1}
      - expr: *firing
        eval_time: 125m
        exp_samples:
          - {labels: '{alertname="WeirPoolDown", pool="cut"}', value: 1}
          - {labels: '{alertname="WeirPoolNeedsReplicas", pool="short"}', value: 1}
          - {labels: '{alertname="WeirBackendDown", backend="dead"}', value: 1}
          - {labels: '{alertname="WeirBackendLeftDrained", backend="drained"}', value: 1}
          - {labels: '{alertname="WeirBackendMetricsStale", backend="blind"}', value: 1}
          - {labels: '{alertname="WeirBackendFlapping", backend="flaps"}', value: 1}
          - {labels: '{alertname="WeirBackendPreempting", backend="full"}', value: 1}
          - {labels: '{alertname="WeirCacheThrashing", pool="agents"}', value: 1}
          - {labels: '{alertname="WeirDiscoveryFailing"}', value: 1}

  - name: a pool of one is short only if its load needs more, or it has lost a replica
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_autoscaling_spare_replicas{job="weir", instance="a"}', values: 1x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="calm"}', values: 1x130}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="calm"}', values: 2x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="busy"}', values: 1x130}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="busy"}', values: 3x130}
      - {series: 'weir_pool_backends{job="weir", instance="a", pool="shrunk"}', values: 2x80 1x50}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="shrunk"}', values: 2x130}
    promql_expr_test:
      - expr: *firing
        eval_time: 125m
        exp_samples:
          - {labels: '{alertname="WeirPoolNeedsReplicas", pool="busy"}', value: 1}
          - {labels: '{alertname="WeirPoolNeedsReplicas", pool="shrunk"}', value: 1}

  - name: a pool at zero is down only once it has failed to start for a quarter of an hour
    interval: 1m
    input_series:
      - *a
      - {series: 'weir_pool_backends_available{job="weir", instance="a", pool="cold"}', values: 0x60}
      - {series: 'weir_pool_replicas_wanted{job="weir", instance="a", pool="cold"}', values: 0x30 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - {expr: *firing, eval_time: 44m, exp_samples: []}
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="WeirPoolDown", pool="cold"}', value: 1}

  - name: faults of gateways fire, but not for as long as a restart takes
    interval: 1m
    input_series:
      - *a
      - *b
      - {series: 'weir_gateways{job="weir", instance="a"}', values: 2x40} # b has no Redis
      - {series: 'up{job="weir", instance="c"}', values: 0x40}
      - {series: 'weir_event_loop_busy_ratio{job="weir", instance="a"}', values: 0.75x40}
      - {series: 'weir_event_loop_lag_seconds{job="weir", instance="b"}', values: 0.3x40}
      - {series: 'weir_redis_connected{job="weir", instance="a"}', values: 0x40}
      - {series: 'weir_config_last_reload_successful{job="weir", instance="a"}', values: 0x40}
      - {series: 'weir_config_last_reload_successful{job="weir", instance="b"}', values: 1x40}
      - {series: 'weir_config_restart_needed{job="weir", instance="a"}', values: 1x40}
      - {series: 'weir_notice{job="weir", instance="a", kind="fewer_slots", subject="x"}', values: 1x40}
      - {series: 'weir_notice{job="weir", instance="b", kind="gateway_lag", subject="gateway"}', values: 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="WeirGatewayDown", instance="c"}', value: 1}
          - {labels: '{alertname="WeirGatewayBusy", instance="a"}', value: 1}
          - {labels: '{alertname="WeirGatewayBusy", instance="b"}', value: 1}
          - {labels: '{alertname="WeirGatewayOverloaded", instance="b"}', value: 1}
          - {labels: '{alertname="WeirRedisLost"}', value: 1}
          - {labels: '{alertname="WeirGatewaysNotSharing"}', value: 1}
          - {labels: '{alertname="WeirConfigRefused"}', value: 1}
          - {labels: '{alertname="WeirRestartNeeded"}', value: 1}
          - {labels: '{alertname="WeirNotice", kind="fewer_slots", subject="x"}', value: 1}

  - name: losing the last gateway pages
    interval: 1m
    input_series:
      - {series: 'weir_build_info{job="weir", instance="a"}', values: 1x5 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="WeirDown"}', value: 1}
