apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: convserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: convserve
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
