# Spot workers with 16 vCPUs each, and no GPU
defaults:
  - aws

worker:
  type: c6i.4xlarge
  disk_gb: 100
