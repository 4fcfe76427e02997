# promtool test rules deploy/monitoring/rules.test.yaml
# Each alert is shown to fire, and to stay quiet in the nearest case that is no fault.
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: one replica goes at 10 minutes, and the other at 20; another job's target is none of ours
    interval: 1m
    input_series:
      - {series: 'up{job="convserve", instance="a"}', values: 1x9 0x20}
      - {series: 'up{job="convserve", instance="b"}', values: 1x19 0x10}
      - {series: 'up{job="node", instance="c"}', values: 0x9 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: ConvserveReplicaDown}
      - {eval_time: 14m, alertname: ConvserveReplicaDown}
      - eval_time: 15m
        alertname: ConvserveReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: convserve, instance: a}
            exp_annotations: {summary: a does not answer Prometheus.}
      - {eval_time: 21m, alertname: ConvserveDown}
      - &down
        eval_time: 22m
        alertname: ConvserveDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No convserve server answers Prometheus.}

  - name: there is no target at all
    interval: 1m
    alert_rule_test: [*down]

  - name: a crash loop, and one restart of a server with three workers
    interval: 1m
    input_series:
      - {series: 'convserve_process_start_time_seconds{instance="a", worker="0"}', values: 1x4 2x4 3x4 4x4}
      - {series: 'convserve_process_start_time_seconds{instance="b", worker="0"}', values: 1x9 2x9}
      - {series: 'convserve_process_start_time_seconds{instance="b", worker="1"}', values: 1x9 2x9}
      - {series: 'convserve_process_start_time_seconds{instance="b", worker="2"}', values: 1x9 2x9}
    alert_rule_test:
      - eval_time: 19m
        alertname: ConvserveRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a restarted 3 times in 30 minutes.}

  - name: failures and refusals count on every protocol; probes and clients' mistakes do not
    interval: 1m
    input_series:
      - series: 'convserve_requests_total{job="bad", kind="prediction", route="/predict", status="200"}'
        values: 0+850x20
      - series: 'convserve_requests_total{job="bad", kind="prediction", route="/v2/models/{name}/infer", status="500"}'
        values: 0+50x20
      - series: 'convserve_requests_total{job="bad", kind="prediction", route="/inference.GRPCInferenceService/ModelInfer", status="503"}'
        values: 0+100x20
      - series: 'convserve_requests_total{job="bad", kind="probe", route="/inference.GRPCInferenceService/ServerLive", status="200"}'
        values: 0+9000x20
      - series: 'convserve_requests_total{job="good", kind="prediction", route="/predict", status="200"}'
        values: 0+900x20
      - series: 'convserve_requests_total{job="good", kind="prediction", route="/predict", status="415"}'
        values: 0+90x20
      - series: 'convserve_requests_total{job="good", kind="prediction", route="/predict", status="500"}'
        values: 0+5x20
      - series: 'convserve_requests_total{job="good", kind="prediction", route="/predict", status="503"}'
        values: 0+5x20
      - {series: 'convserve_requests_total{job="good", kind="probe", route="/readyz", status="503"}', values: 0+900x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: ConvserveFailingRequests}
      - eval_time: 15m
        alertname: ConvserveFailingRequests
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: 5% of requests fail with 500.}
      - {eval_time: 9m, alertname: ConvserveOverloaded}
      - eval_time: 15m
        alertname: ConvserveOverloaded
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: 10% of requests are refused with 503.}

  - name: slow answers among quick probes, and batches that rightly take long
    interval: 1m
    input_series:
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="prediction", route="/predict", le="1.0"}'
        values: 0+90x20
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="prediction", route="/predict", le="2.5"}'
        values: 0+100x20
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="prediction", route="/predict", le="+Inf"}'
        values: 0+100x20
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="probe", route="ServerLive", le="1.0"}'
        values: 0+9000x20
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="probe", route="ServerLive", le="2.5"}'
        values: 0+9000x20
      - series: 'convserve_request_duration_seconds_bucket{job="bad", kind="probe", route="ServerLive", le="+Inf"}'
        values: 0+9000x20
      - series: 'convserve_request_duration_seconds_bucket{job="good", kind="prediction", route="/predict", le="1.0"}'
        values: 0+9x20
      - series: 'convserve_request_duration_seconds_bucket{job="good", kind="prediction", route="/predict", le="2.5"}'
        values: 0+9x20
      - series: 'convserve_request_duration_seconds_bucket{job="good", kind="prediction", route="/predict", le="+Inf"}'
        values: 0+9x20
      - series: 'convserve_request_duration_seconds_bucket{job="good", kind="prediction", route="/predict/batch", le="2.5"}'
        values: 0+9x20
      - series: 'convserve_request_duration_seconds_bucket{job="good", kind="prediction", route="/predict/batch", le="+Inf"}'
        values: 0+9x20
    alert_rule_test:
      - eval_time: 15m
        alertname: ConvserveSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: The slowest 1% of requests take over 2.35s.}

  - name: a long queue, a slow model with a short one, and an idle server
    interval: 1m
    input_series:
      - {series: 'convserve_stage_duration_seconds_sum{job="bad", stage="queue"}', values: 0+30x20}
      - {series: 'convserve_stage_duration_seconds_count{job="bad", stage="queue"}', values: 0+100x20}
      - {series: 'convserve_stage_duration_seconds_sum{job="good", stage="queue"}', values: 0+15x20}
      - {series: 'convserve_stage_duration_seconds_count{job="good", stage="queue"}', values: 0+100x20}
      - {series: 'convserve_stage_duration_seconds_sum{job="good", stage="inference"}', values: 0+90x20}
      - {series: 'convserve_stage_duration_seconds_count{job="good", stage="inference"}', values: 0+100x20}
      - {series: 'convserve_stage_duration_seconds_sum{job="idle", stage="queue"}', values: 30x20}
      - {series: 'convserve_stage_duration_seconds_count{job="idle", stage="queue"}', values: 10x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: ConvserveQueueing
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: "Images wait 300ms for a lane, on average."}

  - name: drift is judged for each version against its own reference, over all replicas
    interval: 1m
    input_series:
      # From 0.9 to 0.75, as the mean of two replicas.
      - {series: 'convserve_reference_confidence{model="m", version="2", instance="a"}', values: 0.9x40}
      - {series: 'convserve_reference_confidence{model="m", version="2", instance="b"}', values: 0.9x40}
      - {series: 'convserve_confidence_sum{model="m", version="2", instance="a"}', values: 0+70x40}
      - {series: 'convserve_confidence_sum{model="m", version="2", instance="b"}', values: 0+80x40}
      - {series: 'convserve_confidence_count{model="m", version="2", instance="a"}', values: 0+100x40}
      - {series: 'convserve_confidence_count{model="m", version="2", instance="b"}', values: 0+100x40}
      # A version that was always unsure, and is a little more so.
      - {series: 'convserve_reference_confidence{model="m", version="1"}', values: 0.6x40}
      - {series: 'convserve_confidence_sum{model="m", version="1"}', values: 0+50x40}
      - {series: 'convserve_confidence_count{model="m", version="1"}', values: 0+100x40}
      # A reference of 1.
      - {series: 'convserve_reference_confidence{model="certain"}', values: 1x40}
      - {series: 'convserve_confidence_sum{model="certain"}', values: 0+99x40}
      - {series: 'convserve_confidence_count{model="certain"}', values: 0+100x40}
      # Too few images to tell.
      - {series: 'convserve_reference_confidence{model="rare"}', values: 0.9x40}
      - {series: 'convserve_confidence_sum{model="rare"}', values: 0+1x40}
      - {series: 'convserve_confidence_count{model="rare"}', values: 0+5x40}
      # No reference in the card.
      - {series: 'convserve_confidence_sum{model="unmeasured"}', values: 0+10x40}
      - {series: 'convserve_confidence_count{model="unmeasured"}', values: 0+100x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: ConvserveDrift}
      - eval_time: 21m
        alertname: ConvserveDrift
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations:
              summary: m version 2 is less sure than on its held-out data (drift score 0.50).
              description: Look at the recent images in DIR/MODEL/guessed, which a server keeps if it runs with --capture DIR.

  - name: unknown images are drift even where the model is as sure as ever
    interval: 1m
    input_series:
      # From 4% to 20%, as the mean of two replicas.
      - {series: 'convserve_reference_unknown_share{model="m", version="2", instance="a"}', values: 0.04x40}
      - {series: 'convserve_reference_unknown_share{model="m", version="2", instance="b"}', values: 0.04x40}
      - {series: 'convserve_decisions_total{model="m", version="2", instance="a", decision="unknown"}', values: 0+35x40}
      - {series: 'convserve_decisions_total{model="m", version="2", instance="b", decision="unknown"}', values: 0+5x40}
      - {series: 'convserve_confidence_count{model="m", version="2", instance="a"}', values: 0+100x40}
      - {series: 'convserve_confidence_count{model="m", version="2", instance="b"}', values: 0+100x40}
      # A few more than its reference, and many to review.
      - {series: 'convserve_reference_unknown_share{model="near"}', values: 0.04x40}
      - {series: 'convserve_decisions_total{model="near", decision="unknown"}', values: 0+13x40}
      - {series: 'convserve_decisions_total{model="near", decision="review"}', values: 0+80x40}
      - {series: 'convserve_confidence_count{model="near"}', values: 0+100x40}
      # Too few images to tell.
      - {series: 'convserve_reference_unknown_share{model="rare"}', values: 0.04x40}
      - {series: 'convserve_decisions_total{model="rare", decision="unknown"}', values: 0+5x40}
      - {series: 'convserve_confidence_count{model="rare"}', values: 0+5x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: ConvserveDrift}
      - eval_time: 21m
        alertname: ConvserveDrift
        exp_alerts:
          - exp_labels: {severity: warning, signal: unknown, model: m, version: "2"}
            exp_annotations:
              summary: 20% of the images for m version 2 are unlike its training images.
              description: Look at the recent images in DIR/MODEL/guessed, which a server keeps if it runs with --capture DIR.

  - name: a minute of odd images is no drift, even with no other traffic
    interval: 1m
    input_series:
      - {series: 'convserve_reference_confidence{model="m"}', values: 0.9x40}
      - {series: 'convserve_confidence_sum{model="m"}', values: 0 200x39}
      - {series: 'convserve_confidence_count{model="m"}', values: 0 1000x39}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="ConvserveDrift", alertstate="firing"}[40m])
        eval_time: 40m
      - expr: count(count_over_time(ALERTS{alertname="ConvserveDrift", alertstate="pending"}[40m]))
        eval_time: 40m
        exp_samples: [{labels: "{}", value: 1}]

  - name: many rejected images, a small share of them, and a large share of very few
    interval: 1m
    input_series:
      - {series: 'convserve_rejected_images_total{model="bad", reason="damaged_image"}', values: 0+15x30}
      - {series: 'convserve_rejected_images_total{model="bad", reason="unsupported_image"}', values: 0+10x30}
      - {series: 'convserve_batch_size_sum{model="bad"}', values: 0+75x30}
      - {series: 'convserve_rejected_images_total{model="good", reason="damaged_image"}', values: 0+5x30}
      - {series: 'convserve_batch_size_sum{model="good"}', values: 0+95x30}
      - {series: 'convserve_rejected_images_total{model="rare", reason="damaged_image"}', values: 0+0.5x30}
      - {series: 'convserve_batch_size_sum{model="rare"}', values: 0x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: ConvserveRejectingImages
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: bad rejects 25% of its images.}

  - name: a broken file, and one that was caught while it was being copied
    interval: 1m
    input_series:
      - {series: 'convserve_model_load_failed{model="m", version="2", instance="a"}', values: 1x5}
      - {series: 'convserve_model_load_failed{model="m", version="2", instance="b"}', values: 1x5}
      - {series: 'convserve_model_load_failed{model="m", version="3", instance="a"}', values: 1 stale}
    alert_rule_test:
      - eval_time: 3m
        alertname: ConvserveModelNotLoaded
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations: {summary: The file of m version 2 cannot be served.}
