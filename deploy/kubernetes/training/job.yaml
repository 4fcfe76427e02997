# Gives each of the Job's pods a name in DNS, so that they can find the first one.
apiVersion: v1
kind: Service
metadata:
  name: convserve-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: convserve-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: convserve-train
spec:
  completionMode: Indexed
  # The number of nodes stands here twice, and in --nnodes.
  completions: 2
  parallelism: 2
  # When one pod is lost the others fail too. All are replaced, and go on from the last checkpoint.
  backoffLimit: 6
  podReplacementPolicy: Failed  # never two pods of one rank
  template:
    spec:
      restartPolicy: Never
      subdomain: convserve-train
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: convserve-train
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1  # the GPUs of each pod
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=convserve-train-0.convserve-train
            - --master-port=29500
            - --module
            - convserve
          # The image's own default is the CPU.
          args: [train, /data/pictures, --out, /data/run, --resume, --device, cuda]
          env:
            - {name: HF_HOME, value: /data/hub}  # pretrained weights are fetched once
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: convserve-data}  # ReadWriteMany
        - name: tmp
          emptyDir: {}
        - name: shared-memory  # a container gets 64 MB, too little for NCCL and data loaders
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
