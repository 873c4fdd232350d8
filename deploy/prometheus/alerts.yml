# Give each cluster a scrape job of its own. Every daemon reports the whole cluster's health, so these rules
# take the maximum over a job. docs/runbook.md has an entry for each trouble's code.
groups:
  - name: sheepgroup
    rules:
      # Every failover is unavailable for a moment.
      - alert: SheepgroupUnavailable
        expr: max by (job) (sheepgroup_health{health="unavailable"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some data cannot be read or written, or a node cannot tell. Run `sheepgroup cluster health`.

      # Copying begins only after the grace time of 10 minutes. A moment of `unavailable` does not restart the wait.
      - alert: SheepgroupDegraded
        expr: max by (job) (sheepgroup_health{health="ok"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A copy is lacking, or a node is sick. Run `sheepgroup cluster health`.

      - alert: SheepgroupDataTrouble
        expr: max by (job, code) (sheepgroup_troubles{code=~"disk-full|objects-unreadable"}) > 0
        labels: {severity: critical}
        annotations:
          summary: See {{ $labels.code }} in the runbook.

      - alert: SheepgroupLastingTrouble
        expr: max by (job, code) (sheepgroup_troubles{code=~"disk-nearly-full|disk-slow|recovery-stuck"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: See {{ $labels.code }} in the runbook.

      # A cluster with zones to spare replaces the copies of a lost node, and its health is then ok again.
      - alert: SheepgroupNodeAbsent
        expr: max by (job) (sheepgroup_nodes_absent) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A storage node is away. Start it, or remove it with `sheepgroup node remove`.

      - alert: SheepgroupRequestErrors
        expr: |
          sum by (job) (rate(sheepgroup_storage_request_errors_total[2m]))
            / sum by (job) (rate(sheepgroup_storage_requests_total[2m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of requests fail. The label `cause` of the errors says why.

      # This sees only that all clusters are gone. With several, repeat the rule with each one's job.
      - alert: SheepgroupNoMetrics
        expr: absent(sheepgroup_health)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No daemon answers a scrape.
