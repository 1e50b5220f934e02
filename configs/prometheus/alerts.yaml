# Alert rules for Antrum's /metrics. They expect a scrape job named "antrum".
groups:
  - name: antrum
    rules:
      - alert: AntrumDown
        expr: up{job="antrum"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Antrum does not answer. Check the service, its database and the scrape token.
      - alert: AntrumBacklog
        expr: max by (job) (antrum_queue_age_seconds > 900 or antrum_overdue_seconds > 900)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An image or a study has waited over 15 minutes. A large backfill also causes this.
      - alert: AntrumDeliveryFailing
        expr: max by (job, destination) (antrum_outbox_failing_objects) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Results for {{ $labels.destination }} keep failing. See the status page.
      - alert: AntrumOpenHolds
        expr: max by (job) (antrum_holds) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A study is held until an admin decides whose it is. See the status page.
      - alert: AntrumOpenTasks
        expr: max by (job) (antrum_tasks) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A wrong or unsent result needs attention. See the status page.
      - alert: AntrumAuditForwardingBehind
        expr: max by (job) (antrum_audit_forwarding_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Audit events have not reached the repository for 15 minutes. See the status page.
      - alert: AntrumLowDisk
        expr: antrum_spool_free_bytes < 10e9
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The spool has under 10 GB free. Antrum refuses images at keep_free_megabytes.
      - alert: AntrumNoImages
        # As on the status page. A weekend is shorter.
        expr: time() - max by (job) (antrum_last_image_timestamp_seconds) > 3 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No image has come for three days. Check the PACS's routing and refused senders.
