"""Code that runs on the EC2 instances of a cluster."""
