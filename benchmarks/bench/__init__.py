"""Capacity beside other routers, over HTTP."""
