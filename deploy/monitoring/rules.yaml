# Recording and alert rules. docs/monitoring.md says what to do about each alert.
# Traffic rules count only the routes that classify images: a probe's 503 during a shutdown is no failure.
groups:
  - name: convserve-traffic
    rules:
      - record: job_status:convserve_requests:rate5m
        expr: >-
          sum by (namespace, job, status) (rate(convserve_requests_total{kind="prediction"}[5m]))

      - record: job:convserve_request_duration_seconds:p99_5m
        expr: >-
          histogram_quantile(0.99, sum by (namespace, job, le) (rate(convserve_request_duration_seconds_bucket{
          kind="prediction", route!~".*/batch"}[5m])))

      - record: job:convserve_queue_wait_seconds:mean5m
        expr: >-
          sum by (namespace, job) (rate(convserve_stage_duration_seconds_sum{stage="queue"}[5m]))
          / sum by (namespace, job) (rate(convserve_stage_duration_seconds_count{stage="queue"}[5m]))

      - alert: ConvserveDown
        expr: (sum(up{job=~".*convserve.*"}) or vector(0)) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No convserve server answers Prometheus.

      - alert: ConvserveReplicaDown
        expr: up{job=~".*convserve.*"} < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: ConvserveRestarting
        expr: max by (namespace, job, instance) (changes(convserve_process_start_time_seconds[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes."

      - alert: ConvserveFailingRequests
        expr: >-
          sum without (status) (job_status:convserve_requests:rate5m{status="500"})
          / sum without (status) (job_status:convserve_requests:rate5m) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with 500."

      - alert: ConvserveOverloaded
        expr: >-
          sum without (status) (job_status:convserve_requests:rate5m{status="503"})
          / sum without (status) (job_status:convserve_requests:rate5m) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused with 503."

      - alert: ConvserveSlow
        expr: job:convserve_request_duration_seconds:p99_5m > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The slowest 1% of requests take over {{ $value | humanizeDuration }}."

      - alert: ConvserveQueueing
        expr: job:convserve_queue_wait_seconds:mean5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Images wait {{ $value | humanizeDuration }} for a lane, on average."

  - name: convserve-models
    rules:
      - record: model:convserve_images:increase15m
        expr: sum by (namespace, job, model, version) (increase(convserve_confidence_count[15m]))

      - record: model:convserve_confidence:mean15m
        expr: >-
          sum by (namespace, job, model, version) (increase(convserve_confidence_sum[15m]))
          / model:convserve_images:increase15m

      - record: model:convserve_reference_confidence:min
        expr: min by (namespace, job, model, version) (convserve_reference_confidence)

      # How far confidence has fallen below its reference r, in units of sqrt(r (1 - r)). That is the largest standard
      # deviation that numbers between 0 and 1 with mean r can have, so one threshold suits sure and unsure models.
      # The floor keeps a reference of nearly 1 from making a drift of every hair's breadth.
      - record: model:convserve_drift:score15m
        expr: >-
          (model:convserve_reference_confidence:min - model:convserve_confidence:mean15m)
          / sqrt(clamp_min(
          model:convserve_reference_confidence:min * (1 - model:convserve_reference_confidence:min), 0.01))

      # Only models that can tell unknown images have this series.
      - record: model:convserve_unknown:share15m
        expr: >-
          sum by (namespace, job, model, version) (increase(convserve_decisions_total{decision="unknown"}[15m]))
          / model:convserve_images:increase15m

      - record: model:convserve_rejected_images:increase15m
        expr: sum by (namespace, job, model, version) (increase(convserve_rejected_images_total[15m]))

      # Those that reached the model, to be classified or embedded.
      - record: model:convserve_read_images:increase15m
        expr: sum by (namespace, job, model, version) (increase(convserve_batch_size_sum[15m]))

      # Over 100 images, chance moves the score with a standard deviation of 0.1 at most.
      - alert: ConvserveDrift
        expr: model:convserve_drift:score15m > 0.3 and model:convserve_images:increase15m > 100
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} version {{ $labels.version }} is less sure than on its held-out data
            (drift score {{ $value | printf "%.2f" }}).
          description: Look at the recent images in DIR/MODEL/guessed, which a server keeps if it runs with --capture DIR.

      # This sees strange images that the model is sure about. With a reference of 5% or less, chance moves the share
      # of 100 images with a standard deviation of 0.022 at most.
      - alert: ConvserveDrift
        expr: >-
          model:convserve_unknown:share15m
          > max by (namespace, job, model, version) (convserve_reference_unknown_share) + 0.1
          and model:convserve_images:increase15m > 100
        for: 20m
        labels: {severity: warning, signal: unknown}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the images for {{ $labels.model }} version {{ $labels.version }}
            are unlike its training images.
          description: Look at the recent images in DIR/MODEL/guessed, which a server keeps if it runs with --capture DIR.

      - alert: ConvserveRejectingImages
        expr: >-
          model:convserve_rejected_images:increase15m
          / (model:convserve_rejected_images:increase15m + model:convserve_read_images:increase15m) > 0.1
          and model:convserve_rejected_images:increase15m > 10
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} rejects {{ $value | humanizePercentage }} of its images."

      - alert: ConvserveModelNotLoaded
        expr: max by (namespace, job, model, version) (convserve_model_load_failed) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The file of {{ $labels.model }} version {{ $labels.version }} cannot be served."
