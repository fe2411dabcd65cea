"""Follows a conversation from turn to turn: notices drift, and keeps turns exact."""
