"""Following the engines' KV cache events over ZeroMQ."""
