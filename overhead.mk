# What the gateway itself costs: see docs/results.md.
.PHONY: bench-overhead

bench-overhead: $(VENV)/.installed-dev peers
	@exec $(BIN)/python -m benchmarks.overhead --peers $(PEERS)/bin $(ARGS)
