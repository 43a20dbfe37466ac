PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint docs bench mutants release-check

demo: .venv/.all
	$(BIN)/python -m varlen demo

# The tests start many processes, which should not each compile varlen again.
test: .venv/.dev
	$(BIN)/python -m compileall -q varlen
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-long: .venv/.dev
	HYPOTHESIS_PROFILE=long $(BIN)/pytest tests/properties --timeout 0

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.import_cycles

docs: .venv/.dev
	$(BIN)/mkdocs build
	@echo Open build/site/index.html, or search it under .venv/bin/mkdocs serve

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed

# MODULES chooses the mutants by name, and TESTS the tests as pytest's -k does. No earlier result is reused.
MODULES ?= varlen.policies.* varlen.layout.* varlen.sampling.*
mutants: .venv/.dev
	rm -rf mutants
	set -f; HYPOTHESIS_PROFILE=mutants PYTEST_ADDOPTS="-k '$(TESTS)'" $(BIN)/mutmut run $(MODULES)
	$(BIN)/mutmut results | grep -v 'not checked' || true

release-check: .venv/.dev
	$(BIN)/python -m tools.release_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that it is installed again only when the requirements change.
# Tests and benchmarks use only Megatron's data code, which needs none of its requirements.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter dev bench,$*),$(BIN)/python -m pip install --quiet --no-deps "megatron-core>=0.16")
	touch $@
