"""What the gateway relies on from an engine. Each test runs on the simulated one and on vLLM."""
