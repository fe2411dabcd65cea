"""Finishing a broken stream on another replica."""
