PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := dev

.PHONY: demo test lint test-install test-lowest test-gpu

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)")

test: $(VENV)/.installed-all
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-install: $(VENV)/.installed-all
	.ci/install $(BIN)/python

# The tests again, with each dependency at its lower bound laid over the environment.
test-lowest: $(VENV)/.installed-all
	rm -rf build/lowest && mkdir -p build && $(BIN)/python requirements/lowest.py > build/lowest.txt
	$(BIN)/python -m pip install --no-deps --target build/lowest -r build/lowest.txt
	$(BIN)/python -m pip install --upgrade --target build/lowest $$(grep '^pydantic' build/lowest.txt)  # with its own core
	PYTHONPATH=$(CURDIR)/build/lowest PYTEST_ADDOPTS="-p no:platformdirs" $(MAKE) test  # only the newer one has that plugin

# On a GPU host: the tests marked `gpu`, then the GPU benchmark. TensorRT is tried, and its tests skip without it.
test-gpu: $(VENV)/.installed-all
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch sees no GPU here.")'
	-$(BIN)/python -m pip install --editable ".[tensorrt]"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "deploykit needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.installed-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	@touch $@ $(VENV)/.installed-demo
