"""The models as a relay sees them, and what it does to a prompt before routing it."""
