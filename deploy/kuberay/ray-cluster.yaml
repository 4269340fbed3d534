apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orchestrator
spec:
  rayVersion: "2.61.0"
  # KubeRay creates the token, in a Secret with the cluster's name.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300  # a new node must pull a multi-gigabyte image
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # reserves the head's CPUs for Ray and the job drivers
    template:
      metadata:
        annotations:
          # Evicting the head would kill every job.
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: orchestrator-head
        shareProcessNamespace: true  # as PID 1, Ray would not reap orphaned job processes
        securityContext: &not-root
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: ray
            image: orchestrator
            securityContext: *unprivileged
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            envFrom:
              # MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD
              - secretRef: {name: mlflow, optional: true}
            resources:
              # For Ray, its object store, and two 4 GB drivers. The disk holds their data cache.
              requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 40Gi}
              limits: {memory: 16Gi}

  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: orchestrator-worker
          securityContext: *not-root
          terminationGracePeriodSeconds: 120
          containers:
            - name: ray
              image: orchestrator
              securityContext: *unprivileged
              env: &draining
                # Time for trials to checkpoint. Ray needs the rest of the grace period to stop.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "100"}
              resources:
                # Ray takes its CPU count from the limit. This fits a node with 8 CPUs and 32 GiB.
                requests: {cpu: "7", memory: 24Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "7", memory: 24Gi}

    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: orchestrator-worker
          securityContext: *not-root
          terminationGracePeriodSeconds: 120
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: orchestrator
              securityContext: *unprivileged
              env: *draining
              resources:
                requests: {cpu: "7", memory: 24Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
