# Example Prometheus alert rules for killcord. List this file under rule_files, and tune the numbers.
groups:
  - name: killcord
    rules:
      - alert: KillcordLocked
        expr: killcord_locked == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.agent }} is locked, and stays down until a person resumes it"
          description: "See why: killcord status --name {{ $labels.agent }}"

      - alert: KillcordLeftItsBaseline
        expr: increase(killcord_warnings_total{rule="baseline"}[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: "Steps per run or the spend rate of {{ $labels.agent }} has left its baseline"
          description: "See where it goes: killcord report --since 1h --name {{ $labels.agent }}"

      - alert: KillcordLimitNearlyFull
        expr: killcord_limit_used{on_breach="trip"} / killcord_limit_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has used {{ $value | humanizePercentage }} of {{ $labels.limit }}"

      - alert: KillcordRunsGrewLong
        expr: |
          histogram_quantile(0.99, sum by (agent, le) (rate(killcord_run_steps_bucket{unit="declared"}[10m])))
            > 3 * histogram_quantile(0.99, sum by (agent, le) (rate(killcord_run_steps_bucket{unit="declared"}[1d] offset 1h)))
        labels: {severity: warning}
        annotations:
          summary: "The longest runs of {{ $labels.agent }} take three times their usual steps"

      - alert: KillcordToolIsWastingCalls
        expr: |
          sum by (agent, kind) (increase(killcord_results_total{outcome=~"failed|empty"}[15m]))
            / sum by (agent, kind) (increase(killcord_results_total[15m])) > 0.8
          and sum by (agent, kind) (increase(killcord_results_total[15m])) >= 20
        labels: {severity: warning}
        annotations:
          summary: "Most calls by {{ $labels.agent }} of {{ $labels.kind }} fail or come back empty"

      - alert: KillcordWaitsForAPerson
        expr: killcord_approvals_pending > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has waited an hour for an answer"
          description: "List the questions: killcord approvals --name {{ $labels.agent }}"

      - alert: KillcordBoundIsUnfed
        expr: killcord_unfed_bounds > 0 and killcord_running == 1
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has a bound that nothing is feeding, so it can never fire"

      - alert: KillcordMetricsAreMissing
        expr: absent(killcord_locked)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No killcord metrics are arriving, so none of these alerts can fire"
