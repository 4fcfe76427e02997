# The base, scraped by the Prometheus Operator, with the dashboard.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, ../../monitoring]
