# The claim convserve-data is yours to make, so that deleting this never deletes pictures or a trained model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
