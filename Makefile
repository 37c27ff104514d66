PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := dev
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-quick test-tools lint test-install test-newest test-torch test-lowest test-gpu

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)")

test: $(VENV)/.installed-all
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.installed-all
	$(PYTEST) --quick -q -rfE $(ARGS)

# Triton's server and Torch-TensorRT, whose tests skip without them.
test-tools: build/test-tools/.installed

build/test-tools/.installed: requirements/install_test_tools.py | $(BIN)/python
	$(BIN)/python $< $(@D)
	@touch $@

test-install: $(VENV)/.installed-all
	.ci/install $(BIN)/python

# The media and serving tests in an environment of their own, with whatever pip takes today. Give it the newest PYTHON.
test-newest:
	$(MAKE) test VENV=build/venv-newest ARGS="tests/runtime/inference tests/runtime/media tests/runtime/serving tests/test_predictor.py $(ARGS)"

# The tests that lean on torch's internals, with TORCH=2.11 or another release. Without TORCH, with the newest.
TORCH_VENV := build/venv-torch-$(or $(TORCH),newest)
test-torch: $(TORCH_VENV)/.installed-all
	$(MAKE) test VENV=$(TORCH_VENV) ARGS="tests/compiler/checkpoints tests/compiler/export tests/formats tests/compiler/graphs tests/compiler/quant tests/compiler/training $(ARGS)"

# torch goes in first, as on a user's machine, and must still be there afterwards.
$(TORCH_VENV)/.installed-all: pyproject.toml
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install "torch$(if $(TORCH),==$(TORCH).*)" torchvision
	$(TORCH_VENV)/bin/pip freeze | grep '^torch==' > $(TORCH_VENV)/torch-before.txt
	$(TORCH_VENV)/bin/pip install --editable ".[$(EXTRAS)]"
	$(TORCH_VENV)/bin/pip freeze | grep '^torch==' | diff $(TORCH_VENV)/torch-before.txt -
	@touch $@

# The tests again, with each dependency at its lower bound laid over the environment.
test-lowest: $(VENV)/.installed-all
	rm -rf build/lowest && mkdir -p build && $(BIN)/python requirements/lowest.py > build/lowest.txt
	$(BIN)/python -m pip install --no-deps --target build/lowest -r build/lowest.txt
	$(BIN)/python -m pip install --upgrade --target build/lowest $$(grep '^pydantic' build/lowest.txt)  # with its own core
	PYTHONPATH=$(CURDIR)/build/lowest PYTEST_ADDOPTS="-p no:platformdirs" $(MAKE) test  # only the newer one has that plugin

# On a GPU host: the tests marked `gpu`, then a benchmark, into gpu-report.md. TensorRT is tried, and skipped if it is not there.
test-gpu: $(VENV)/.installed-all
	-$(BIN)/python -m pip install --editable ".[tensorrt]"
	$(BIN)/python benchmarks/prove_gpu.py --minutes 30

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

ifneq ($(VENV),$(TORCH_VENV))
$(VENV)/.installed-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --no-deps "trackers>=2.6,<3"  # the OpenCV that it asks for would overwrite the headless one
	@touch $@ $(VENV)/.installed-demo
endif
