"""Local servers, clusters and fault injection for the tests and benchmarks."""
