"""What the gateway itself costs in CPU and memory."""
