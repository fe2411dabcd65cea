"""Benchmarks of prefixgate against other routers, over HTTP on loopback."""
