PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.profile
	$(BIN)/fplint check examples/train_with_bugs.py --select FP201; test $$? -eq 1
	$(BIN)/fplint profile examples/odometry.py
	$(BIN)/fplint profile examples/train_with_bugs.py --train
	$(BIN)/fplint run examples/late_nan.py
	$(BIN)/fplint compare examples/norms.py:original examples/norms.py:port --input 8x64; test $$? -eq 1

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stem names the extra to install.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@
