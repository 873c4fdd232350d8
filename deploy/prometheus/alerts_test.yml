# promtool test rules alerts_test.yml. A series has one value a minute.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a failover is no alert, and an outage is one for the whole cluster
    interval: 1m
    input_series:
      - {series: 'sheepgroup_health{job="a", instance="n0", health="unavailable"}', values: 0 1 0 1 1 0}
      - {series: 'sheepgroup_health{job="a", instance="n1", health="unavailable"}', values: 0 1 0 1 1 0}
      - {series: 'sheepgroup_health{job="b", instance="n2", health="unavailable"}', values: 0 0 0 0 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: SheepgroupUnavailable}
      - {eval_time: 3m, alertname: SheepgroupUnavailable}
      - eval_time: 4m
        alertname: SheepgroupUnavailable
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: Some data cannot be read or written, or a node cannot tell. Run `sheepgroup cluster health`.
      - {eval_time: 5m, alertname: SheepgroupUnavailable}
      - {eval_time: 5m, alertname: SheepgroupNoMetrics}

  - name: a degraded cluster is given time to recover, which a failover does not extend
    interval: 1m
    input_series:
      - {series: 'sheepgroup_health{job="a", instance="n0", health="ok"}', values: 0+0x15}
      - {series: 'sheepgroup_health{job="a", instance="n0", health="degraded"}', values: 1+0x6 0 1+0x7}
      - {series: 'sheepgroup_health{job="a", instance="n0", health="unavailable"}', values: 0+0x6 1 0+0x7}
      - {series: 'sheepgroup_health{job="b", instance="n2", health="ok"}', values: 1+0x15}
      - {series: 'sheepgroup_health{job="b", instance="n3", health="ok"}', values: 0+0x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: SheepgroupDegraded}
      - eval_time: 15m
        alertname: SheepgroupDegraded
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: A copy is lacking, or a node is sick. Run `sheepgroup cluster health`.

  - name: troubles that refuse requests alert at once, and those of a sick node once they last
    interval: 1m
    input_series:
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="disk-full"}', values: 0 1+0x5}
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="objects-unreadable"}', values: 0 1+0x5}
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="disk-nearly-full"}', values: 0 2+0x5}
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="disk-slow"}', values: 0 1+0x5}
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="recovery-stuck"}', values: 0 1+0x5}
      - {series: 'sheepgroup_troubles{job="a", instance="n0", code="draining"}', values: 0 1+0x5}
    alert_rule_test:
      - {eval_time: 0m, alertname: SheepgroupDataTrouble}
      - eval_time: 1m
        alertname: SheepgroupDataTrouble
        exp_alerts:
          - exp_labels: {job: a, severity: critical, code: disk-full}
            exp_annotations: {summary: See disk-full in the runbook.}
          - exp_labels: {job: a, severity: critical, code: objects-unreadable}
            exp_annotations: {summary: See objects-unreadable in the runbook.}
      - {eval_time: 5m, alertname: SheepgroupLastingTrouble}
      - eval_time: 6m
        alertname: SheepgroupLastingTrouble
        exp_alerts:
          - exp_labels: {job: a, severity: warning, code: disk-nearly-full}
            exp_annotations: {summary: See disk-nearly-full in the runbook.}
          - exp_labels: {job: a, severity: warning, code: disk-slow}
            exp_annotations: {summary: See disk-slow in the runbook.}
          - exp_labels: {job: a, severity: warning, code: recovery-stuck}
            exp_annotations: {summary: See recovery-stuck in the runbook.}

  - name: a node that stays away is not forgotten
    interval: 1m
    input_series:
      - {series: 'sheepgroup_nodes_absent{job="a", instance="n0"}', values: 1+0x60}
      - {series: 'sheepgroup_nodes_absent{job="b", instance="n2"}', values: 0+0x60}
    alert_rule_test:
      - {eval_time: 59m, alertname: SheepgroupNodeAbsent}
      - eval_time: 60m
        alertname: SheepgroupNodeAbsent
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: A storage node is away. Start it, or remove it with `sheepgroup node remove`.

  - name: errors of 2% alert, and neither 0.5% nor one burst does
    interval: 1m
    input_series:
      - {series: 'sheepgroup_storage_requests_total{job="a", operation="put"}', values: 0+1000x10}
      - {series: 'sheepgroup_storage_request_errors_total{job="a", operation="put", cause="full"}', values: 0+20x10}
      - {series: 'sheepgroup_storage_requests_total{job="b", operation="put"}', values: 0+1000x10}
      - {series: 'sheepgroup_storage_request_errors_total{job="b", operation="put", cause="full"}', values: 0+5x10}
      - {series: 'sheepgroup_storage_requests_total{job="c", operation="put"}', values: 0+1000x10}
      - {series: 'sheepgroup_storage_request_errors_total{job="c", operation="put", cause="retry"}', values: 0 900+0x9}
    alert_rule_test:
      - {eval_time: 5m, alertname: SheepgroupRequestErrors}
      - eval_time: 6m
        alertname: SheepgroupRequestErrors
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: More than 1% of requests fail. The label `cause` of the errors says why.

  - name: a cluster that is all gone cannot say so itself
    interval: 1m
    input_series:
      - {series: 'sheepgroup_health{job="a", instance="n0", health="ok"}', values: 1 1 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: SheepgroupNoMetrics}
      - eval_time: 3m
        alertname: SheepgroupNoMetrics
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No daemon answers a scrape.}
