# Spot workers with one GPU each (T4, 16 GB)
name: default
region: null  # null selects the region that the cluster last started in, or AWS's default
budget_usd: 10
max_hours: 12
idle_minutes: 15
save_minutes: 3
max_workers: 4
market: spot_or_on_demand

head:
  type: m6i.xlarge
  disk_gb: 100
  image: null
  usd_per_hour: null

worker:
  type: g4dn.xlarge
  disk_gb: 150
  image: null
  usd_per_hour: null
worker_idle_minutes: 3

disk_usd_per_gb_month: null
address_usd_per_hour: 0.005  # per public IPv4 address; equal in all commercial regions

bucket: null
read: []
subnets: []
ssh_from: null
ssh_user: ec2-user
metadata_endpoint: http://169.254.169.254
