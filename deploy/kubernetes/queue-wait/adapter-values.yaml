# Values for prometheus-adapter's Helm chart: each pod's mean queue wait over a minute, and 0 for an idle pod.
rules:
  custom:
    - seriesQuery: convserve_stage_duration_seconds_sum{stage="queue",namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: convserve_queue_wait_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(convserve_stage_duration_seconds_sum{stage="queue",<<.LabelMatchers>>}[1m]))
        / clamp_min(
        sum by (<<.GroupBy>>) (rate(convserve_stage_duration_seconds_count{stage="queue",<<.LabelMatchers>>}[1m])),
        0.001)
