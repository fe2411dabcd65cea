"""Benchmarks that compare prefixgate with other routers. They are not part of the wheel."""
