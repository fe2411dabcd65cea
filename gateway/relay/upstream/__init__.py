"""Connections to the replicas, and the reading of their replies."""
