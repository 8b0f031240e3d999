# docs/operations.md has a remedy for each alert. Every API process reports the same values, hence `max`.
groups:
  - name: captiond
    rules:
      - alert: CaptiondDown
        expr: absent(up{job="captiond"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No API process responds, or the database is down."}

      - alert: CaptiondStorageDown
        expr: min(captiond_dependency_up{dependency="storage"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Storage is down, so jobs are rejected."}

      - alert: CaptiondBrokerDown
        expr: min(captiond_dependency_up{dependency="broker"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Redis is down. Jobs are accepted and queued."}

      - alert: CaptiondNoModelWorker
        expr: max by (model) (captiond_backlog_items) > 0 and max by (model) (captiond_warm_workers) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Items are queued for {{ $labels.model }}, and no worker has loaded it."}

      - alert: CaptiondNoIoWorker
        expr: max(captiond_workers{role="io"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No I/O worker is running, so URL fetches and webhooks have stopped."}

      - alert: CaptiondBeatStopped
        expr: min(captiond_beat_age_seconds) > 60 or min(captiond_sweep_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The sweep does not run, so retries and recovery have stopped."}

      - alert: CaptiondBacklogStalled
        expr: >
          max by (model) (captiond_backlog_age_seconds) > 1800
          and max by (model) (increase(captiond_items_total[30m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No item for {{ $labels.model }} has finished in 30 minutes."}

      - alert: CaptiondBacklogOld
        expr: max by (model) (captiond_backlog_age_seconds) > 86400
        labels: {severity: warning}
        annotations: {summary: "A job for {{ $labels.model }} has been waiting for over a day."}

      - alert: CaptiondWorkersCrashing
        expr: max(increase(captiond_lost_leases_total[30m])) > 10
        labels: {severity: warning}
        annotations: {summary: "Workers repeatedly crash or stall while holding leases."}

      - alert: CaptiondItemsFailing
        expr: >
          sum(max by (model) (increase(captiond_items_total{status="failed"}[30m])))
          > 20 + sum(max by (model) (increase(captiond_items_total{status="succeeded"}[30m])))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More items fail than succeed."}

      - alert: CaptiondWebhooksGivenUp
        expr: max(increase(captiond_webhooks_given_up_total[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: "A webhook has failed its last attempt."}

      - alert: CaptiondServerErrors
        expr: max(increase(captiond_request_errors_total{code="internal_error"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The API returned HTTP 500."}
