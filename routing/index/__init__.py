"""The prefix index, which says how many leading tokens of a prompt each engine holds.

`tree.py` records which prompts were sent where, `extents.py` records which blocks the engines' KV
events announce, and `tiers.py` combines the two into a match. Start at `prefix_index.py`.
"""
