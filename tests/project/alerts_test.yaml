# For `promtool test rules`. Each case has a series that fires its alert, and one that must not.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tagserve", instance="dead"}', values: 0x20}
      - {series: 'up{job="tagserve", instance="restarted"}', values: 1x18 0 0}
      - {series: 'up{job="other", instance="other"}', values: 0x20}
    alert_rule_test:
      - alertname: TagserveDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: tagserve, instance: dead}
            exp_annotations: {summary: "dead gives no metrics. Check that it runs, and Prometheus's key."}

  - interval: 1m
    input_series:
      - {series: 'tagserve_requests_total{model="sick", outcome="ok", router="a"}', values: 0+90x20}
      - {series: 'tagserve_requests_total{model="sick", outcome="model_error", router="b"}', values: 0+10x20}
      - {series: 'tagserve_requests_total{model="full", outcome="ok"}', values: 0+98x20}
      - {series: 'tagserve_requests_total{model="full", outcome="overloaded"}', values: 0+9x20}
      - {series: 'tagserve_requests_total{model="well", outcome="ok"}', values: 0+500x20}
      - {series: 'tagserve_requests_total{model="well", outcome="bad_image"}', values: 0+500x20}
      - {series: 'tagserve_requests_total{model="well", outcome="internal"}', values: 0+1x20}
      - {series: 'tagserve_requests_total{model="well", outcome="overloaded"}', values: 0+1x20}
    alert_rule_test:
      - alertname: TagserveRequestsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: sick}
            exp_annotations: {summary: Over 5% of requests to sick fail. The server's log says why.}
      - alertname: TagserveOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations: {summary: Over 1% of requests to full are refused. Give it more replicas.}

  - interval: 1m
    input_series:
      - {series: 'tagserve_queue_seconds_bucket{model="slow", le="1.0"}', values: 0+80x20}
      - {series: 'tagserve_queue_seconds_bucket{model="slow", le="2.5"}', values: 0+100x20}
      - {series: 'tagserve_queue_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'tagserve_queue_seconds_bucket{model="quick", le="1.0"}', values: 0+95x20}
      - {series: 'tagserve_queue_seconds_bucket{model="quick", le="2.5"}', values: 0+100x20}
      - {series: 'tagserve_queue_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: TagserveRequestsWait
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: Over 10% of requests to slow wait more than 1 s. Give it more replicas.}

  - interval: 1m
    input_series:
      - {series: 'tagserve_load_failures_total{model="pets", version="1"}', values: 0x40}
      - {series: 'tagserve_load_failures_total{model="pets", version="2"}', values: 0x35 1x4}
      - {series: 'tagserve_load_failures_total{model="pets", version="3"}', values: _x35 1x5}
      # It failed long ago, and a scrape was missed just 15 minutes back.
      - {series: 'tagserve_load_failures_total{model="pets", version="4"}', values: 1x24 stale 1x14}
    alert_rule_test:
      - alertname: TagserveLoadFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, model: pets, version: "2"}
            exp_annotations: {summary: "pets v2 failed to load. `tagserve status` says why."}
          - exp_labels: {severity: warning, model: pets, version: "3"}
            exp_annotations: {summary: "pets v3 failed to load. `tagserve status` says why."}

  - interval: 1m
    input_series:
      - {series: 'up{job="tagserve", instance="dropped"}', values: 1x10 stale}
    alert_rule_test:
      - {alertname: TagserveMissing, eval_time: 10m, exp_alerts: []}
      - alertname: TagserveMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: tagserve}
            exp_annotations: {summary: Prometheus finds no server for the job tagserve. Check that one runs.}

  - interval: 1m
    input_series:
      - {series: 'tagserve_cpu_fallback{model="pets", version="1"}', values: 1x20}
      - {series: 'tagserve_cpu_fallback{model="back", version="1"}', values: 1x15 0x5}
    alert_rule_test:
      - alertname: TagserveOnCpu
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: pets, version: "1"}
            exp_annotations: {summary: "pets v1 has fallen back to the CPU. `tagserve status` says why."}

  - interval: 5m
    input_series:
      - {series: 'tagserve_scored_images_total{model="drifts", outcome="unsure"}', values: 0x36 30+30x23}
      - {series: 'tagserve_scored_images_total{model="drifts", outcome="sure"}', values: 0+70x60}
      - {series: 'tagserve_scored_images_total{model="always", outcome="unsure"}', values: 0+30x60}
      - {series: 'tagserve_scored_images_total{model="always", outcome="sure"}', values: 0+70x60}
      - {series: 'tagserve_scored_images_total{model="quiet", outcome="unsure"}', values: 0x36 1+1x23}
      - {series: 'tagserve_scored_images_total{model="quiet", outcome="sure"}', values: 0+1x60}
    alert_rule_test:
      - alertname: TagserveUnsure
        eval_time: 4h
        exp_alerts:
          - exp_labels: {severity: warning, model: drifts}
            exp_annotations: {summary: drifts is unsure more often than it was. Its new images are on the Review page.}
