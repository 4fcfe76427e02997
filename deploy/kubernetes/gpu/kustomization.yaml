# One NVIDIA GPU for each replica. To scale on queue wait, which suits a GPU better, build on ../queue-wait.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: convserve, newName: convserve-cuda}
patches:
  - path: deployment.yaml
