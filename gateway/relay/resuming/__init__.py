"""Carries a broken stream on from another replica. An attempt needs only `resumption.py`."""
