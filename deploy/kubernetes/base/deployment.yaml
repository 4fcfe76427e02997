apiVersion: apps/v1
kind: Deployment
metadata:
  name: convserve
spec:
  # No replica count: the autoscaler owns it, and each apply would reset it.
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    spec:
      automountServiceAccountToken: false
      # The drain delay, then the longest that a request may take: 60 s for its body and 60 s for its run.
      terminationGracePeriodSeconds: 135
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: convserve
      containers:
        - name: convserve
          image: convserve
          env:
            # SIGTERM comes before every proxy has heard that the pod is going, so it serves on for a while.
            - {name: CONVSERVE_DRAIN_DELAY_S, value: "10"}
          ports:
            - {name: http, containerPort: 8000}
          # The server sizes its threads from the CPU limit; with none, it would count all the node's cores.
          # Its budgets follow the memory limit, so that it queues or refuses work rather than be killed.
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
