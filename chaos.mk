# Faults, limits and fuzzing: see docs/development.md.
FUZZ_S ?= 90
FUZZED := $(addprefix fuzz-,request stream kv_events)

.PHONY: chaos soak fuzz $(FUZZED)

chaos: $(VENV)/.installed-dev
	@exec $(BIN)/python -m tests.chaos faults $(ARGS)
	@exec $(BIN)/python -m tests.chaos outages
	@exec $(BIN)/python -m tests.chaos mixed

soak: $(VENV)/.installed-dev
	@exec $(BIN)/python -m tests.chaos limits
	@exec $(BIN)/python -m tests.chaos soak $(ARGS)

fuzz: $(FUZZED)

$(FUZZED): fuzz-%: $(VENV)/.installed-fuzz
	$(BIN)/python -m tests.fuzz $* results/fuzz/$* -artifact_prefix=results/fuzz/$*- \
		-max_total_time=$(FUZZ_S) -max_len=2048 -timeout=60 -verbosity=0 -print_final_stats=1

$(VENV)/.installed-fuzz: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	@touch $@
