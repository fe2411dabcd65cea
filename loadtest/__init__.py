"""Workloads, load generators, the fleet simulator and benchmarks."""
