apiVersion: 1
providers:
  - name: convserve
    type: file
    options:
      path: /etc/grafana/dashboards
