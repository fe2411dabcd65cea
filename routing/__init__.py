"""Decides which engine serves each request. Nothing here opens a socket or reads a clock.

An engine runs its own batch, with a KV cache. A replica is one engine, or one for each of its
data-parallel ranks. The messages and the policies' types call an engine's id `replica`. Start
reading at `scheduler.py`.
"""
