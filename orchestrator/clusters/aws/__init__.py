"""The AWS back end: planning, launching and terminating a cluster under a cost cap."""
