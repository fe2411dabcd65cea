"""Prometheus metrics. Every label's value comes from the settings or the fleet, never a client."""

from prefixgate.gateway.metrics.registry import Metrics

__all__ = ["Metrics"]
