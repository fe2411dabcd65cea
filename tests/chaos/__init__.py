"""Trials that put a running gateway through faults and past its limits."""
