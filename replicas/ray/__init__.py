"""Launching replicas on the nodes of a Ray cluster. Only `driver.py` imports Ray."""
