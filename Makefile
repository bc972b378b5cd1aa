# Every target needs only make and Python 3.11 or newer. Packages go into a virtual environment in .venv.
PYTHON ?= python3
VENV ?= .venv
EXAMPLES ?= 300
BIN = $(VENV)/bin
BENCHMARKS = main_job hard_inputs compiling memory stored files algebra skewed spellings graphs gil threads algebra_memory fibres analysis training cluster planner sampling resume labels updates orders scale atlas
EXTRAS = distributed h5py netcdf4 plot polars s3 scipy sparse xarray

.PHONY: demo install test test-slow soak test-lowest test-interop lint docs bench clean

demo: $(VENV)/.core
	$(BIN)/tensor-engine demo

# What test, lint and docs need, in one go. pip takes minutes over it.
install: | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e ".[test,lint,docs]"
	@touch $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow

# The property tests with fresh seeds, EXAMPLES cases each, and with inputs that spill under a real budget.
soak: $(VENV)/.test
	HYPOTHESIS_PROFILE=soak SOAK_EXAMPLES=$(EXAMPLES) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m hypothesis

# The same tests with the oldest releases that pyproject.toml allows and that have wheels for this Python.
test-lowest: $(VENV)/lowest/.test
	$(VENV)/lowest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

# Checks against TensorFlow, torch and finalfusion, which are too heavy for `make test`.
test-interop: $(VENV)/.interop
	$(BIN)/pytest -q tests/interop/test_*.py

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.test $(VENV)/.bench
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

clean:
	rm -rf $(VENV) site .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

# binsparse, which only the tests use, asks for a newer h5py than the engine needs.
$(VENV)/lowest/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile -q --python $(@D) --resolution lowest-direct --only-binary :all: --no-deps \
		$(EXTRAS:%=--extra %) pyproject.toml -o $(@D)/pins.txt
	grep ^h5py $(@D)/pins.txt > $(@D)/overrides.txt
	$(BIN)/uv pip install -q --python $(@D) --constraint $(@D)/pins.txt --overrides $(@D)/overrides.txt -e ".[test]"
	@touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
