# KServe fetches STORAGE_URI into /mnt/models. Name this resource after the model that it serves: KServe's clients
# call /v2/models/NAME/infer, which here is cifar10.onnx.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: cifar10
  annotations:
    # Without aggregation, KServe points Prometheus at its own proxy's metrics, and ignores the port and path below.
    serving.kserve.io/enable-metric-aggregation: "true"
    serving.kserve.io/enable-prometheus-scraping: "true"
    prometheus.kserve.io/port: "8000"
    prometheus.kserve.io/path: /metrics
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 10
    containers:
      - name: kserve-container
        image: convserve
        env:
          - {name: STORAGE_URI, value: "pvc://models"}
          - {name: PROTOCOL, value: v2}
          - {name: CONVSERVE_MODELS, value: /mnt/models}
          - {name: CONVSERVE_DRAIN_DELAY_S, value: "10"}
        ports:
          - {containerPort: 8000, protocol: TCP}
        resources:
          requests: {cpu: "2", memory: 3Gi}
          limits: {cpu: "2", memory: 3Gi}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          initialDelaySeconds: 60
          timeoutSeconds: 5
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
