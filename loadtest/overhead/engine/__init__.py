"""Replicas that compute nothing, so that a router in front of them can be saturated."""
