PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint bench mutants release-check

demo: .venv/.all
	$(BIN)/python -m varlen demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-long: .venv/.dev
	HYPOTHESIS_PROFILE=long $(BIN)/pytest tests/properties --timeout 0

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed

mutants: .venv/.dev
	$(BIN)/python -m tools.mutants

release-check: .venv/.dev
	$(BIN)/python -m tools.release_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that it is installed again only when the requirements change.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
