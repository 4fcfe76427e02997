apiVersion: apps/v1
kind: Deployment
metadata:
  name: convserve
spec:
  # A spare GPU for a surge pod is rare, and without one the rollout would wait for ever.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: convserve
          env:
            - {name: CONVSERVE_DEVICE, value: cuda}
            - {name: CUDA_CACHE_PATH, value: /tmp/cuda}
          # The cores decode pictures for the GPU, and CUDA's libraries take host memory too.
          resources:
            requests: {cpu: "6", memory: 8Gi}
            limits: {cpu: "6", memory: 8Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
