# Scales on the time that images wait for a lane, as well as on CPU: whichever asks for more replicas wins.
# prometheus-adapter has to serve the metric; adapter-values.yaml tells it how.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../monitored]
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: {name: convserve_queue_wait_seconds}
            target: {type: AverageValue, averageValue: 50m}  # 50 ms
      # The autoscaler multiplies replicas by wait over target, but near saturation a little more load makes many
      # times the wait. So each step is capped, and the next one sees its effect.
      - op: add
        path: /spec/behavior
        value:
          scaleUp:
            policies: [{type: Percent, value: 50, periodSeconds: 90}]
          scaleDown:
            policies: [{type: Pods, value: 1, periodSeconds: 120}]
