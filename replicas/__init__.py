"""Engines: their lifecycle, processes, GPUs, health and cache events."""
