"""An OpenAI-compatible gateway that routes by prefix to the vLLM replicas it supervises."""
