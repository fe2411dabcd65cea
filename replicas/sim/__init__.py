"""A simulated engine that speaks vLLM's wire format."""
