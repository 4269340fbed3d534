"""An AWS emulator on moto, whose EC2 instances boot in network namespaces."""
