apiVersion: v1
kind: Namespace
metadata:
  name: orchestrator
  labels:
    # The head's service account can edit the RayCluster, so a job could request privileged pods.
    pod-security.kubernetes.io/enforce: restricted
