# Prometheus rules, for `rule_files`. They expect the scrape job to be named tagserve.
groups:
  - name: tagserve
    rules:
      - alert: TagserveDown
        expr: up{job="tagserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. Check that it runs, and Prometheus's key."

      # Service discovery drops a pod that is gone, and `up` then has no series to be 0.
      - alert: TagserveMissing
        expr: absent(up{job="tagserve"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus finds no server for the job {{ $labels.job }}. Check that one runs."

      # A caller's own mistakes, such as bad_image, are not counted as failures.
      - alert: TagserveRequestsFail
        expr: |
          sum by (instance, model) (rate(tagserve_requests_total{outcome=~"model_error|internal|load_failed|not_ready|unavailable|deadline_exceeded"}[5m]))
            / sum by (instance, model) (rate(tagserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} fail. The server's log says why."

      - alert: TagserveOverloaded
        expr: |
          sum by (instance, model) (rate(tagserve_requests_total{outcome="overloaded"}[5m]))
            / sum by (instance, model) (rate(tagserve_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} are refused. Give it more replicas."

      - alert: TagserveRequestsWait
        expr: |
          histogram_quantile(0.9, sum by (instance, model, le) (rate(tagserve_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of requests to {{ $labels.model }} wait more than 1 s. Give it more replicas."

      # A version can fail before its first scrape, and increase() does not see that.
      - alert: TagserveLoadFailed
        expr: |
          increase(tagserve_load_failures_total[15m]) > 0
            or (tagserve_load_failures_total > 0 unless last_over_time(tagserve_load_failures_total[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} v{{ $labels.version }} failed to load. `tagserve status` says why."

      # The last hour against the day before it. With few images, a rise would be only chance.
      - alert: TagserveUnsure
        expr: |
          sum by (instance, model) (rate(tagserve_scored_images_total{outcome="unsure"}[1h]))
            / sum by (instance, model) (rate(tagserve_scored_images_total[1h]))
          > 0.05 + 1.5 * sum by (instance, model) (rate(tagserve_scored_images_total{outcome="unsure"}[1d] offset 1h))
            / sum by (instance, model) (rate(tagserve_scored_images_total[1d] offset 1h))
          and sum by (instance, model) (increase(tagserve_scored_images_total[1h])) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is unsure more often than it was. Its new images are on the Review page."

      - alert: TagserveOnCpu
        expr: tagserve_cpu_fallback > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} v{{ $labels.version }} has fallen back to the CPU. `tagserve status` says why."
