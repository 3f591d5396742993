PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-flags lint services services-stop chaos bench bench-scale bench-shapes bench-look bench-changes calibrate lock

demo: $(READY)
	@$(BIN)/rampguard demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-flags: $(READY)
	$(BIN)/pytest tests/live/test_*.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

services: $(READY)
	@$(BIN)/python -m devtools.services start

services-stop: $(READY)
	@$(BIN)/python -m devtools.services stop

chaos: $(READY)
	$(BIN)/python -m chaos.run $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-scale: $(READY)
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-shapes: $(READY)
	$(BIN)/python -m benchmarks.shapes $(ARGS)

bench-look: $(READY)
	$(BIN)/python -m benchmarks.look

bench-changes: $(READY)
	$(BIN)/python -m benchmarks.changes

calibrate: $(READY)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m calibration.run $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --generate-hashes \
		--group dev pyproject.toml -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps -e .
	@touch $@
