PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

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

# Uses $(PYTHON)'s own torch, and installs nothing.
gpu:
	$(PYTHON) tests/gpu/run.py $(ARGS)

# The stem names the extra to install.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@

.PHONY: vsix test-vscode

vsix: editors/vscode/fplint.vsix

editors/vscode/fplint.vsix: $(wildcard $(addprefix editors/vscode/,*.js *.json *.md))
	cd editors/vscode && npm ci --ignore-scripts && npm run package

# Drives the extension in a real VS Code. It needs npm, micromamba and chromium.
CODE_SERVER ?= build/code-server

test-vscode: $(VENV)/.dev vsix $(CODE_SERVER)/bin/code-server
	PATH="$(abspath $(CODE_SERVER))/bin:$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q editors/vscode/tests

$(CODE_SERVER)/bin/code-server:
	micromamba create --yes --quiet --prefix $(abspath $(CODE_SERVER)) --channel conda-forge code-server
