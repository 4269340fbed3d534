# Bind each service account to a cloud role: on EKS, with a Pod Identity association or the
# annotation eks.amazonaws.com/role-arn.

# Reads and writes checkpoint.path. KubeRay also grants it the autoscaler's permissions.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orchestrator-head
---
# Reads uploads/ under checkpoint.path.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orchestrator-worker
automountServiceAccountToken: false
