# Load tests and benchmarks: docs/load-testing.md.
URL ?= http://127.0.0.1:8000

.PHONY: loadtest

# `make loadtest WEB=1` opens locust's page instead.
loadtest: $(VENV)/.installed-dev
	$(BIN)/locust -f loadtest/locustfile.py -H $(URL) -u 16 -r 4 \
		$(if $(WEB),--web-host 127.0.0.1 --class-picker,--headless --only-summary -t 60s) $(ARGS)
