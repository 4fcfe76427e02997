# For a cluster with the Prometheus Operator, and a Grafana whose sidecar loads dashboards from ConfigMaps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service-monitor.yaml]
configMapGenerator:
  - name: convserve-dashboard
    files: [convserve.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
