"""What the load generators send over HTTP, and what they measure in the replies."""
