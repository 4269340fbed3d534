apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: orchestrator
resources:
  - namespace.yaml
  - service-accounts.yaml
  - network-policy.yaml
  - ray-cluster.yaml

# Your build of deploy/Dockerfile. Use a new tag for each build: all nodes need the same image.
images:
  - name: orchestrator
    newName: registry.example.com/orchestrator
    newTag: "1"
