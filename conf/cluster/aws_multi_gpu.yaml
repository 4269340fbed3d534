# Spot workers with four GPUs each (T4, 16 GB), for DDP
defaults:
  - aws

max_workers: 2
worker:
  type: g4dn.12xlarge
