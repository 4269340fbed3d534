# Only the cluster's own pods may connect: gloo and NCCL have no authentication, and use ephemeral
# ports. The policy does not apply to kubelet probes or to kubectl port-forward.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orchestrator
spec:
  podSelector:
    matchLabels:
      ray.io/cluster: orchestrator
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              ray.io/cluster: orchestrator
