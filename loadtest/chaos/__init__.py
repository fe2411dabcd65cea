"""Trials of a whole gateway on simulated replicas: faults, its limits, and a long run."""
