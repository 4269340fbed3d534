"""The built-in networks, and the construction of any network from its spec."""
