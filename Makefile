PYTHON ?= python3
VENV ?= .venv
PEER ?= .venv-peer
BIN := $(VENV)/bin

.PHONY: demo test test-capture fuzz lint stubs bench parity coverage

demo: $(VENV)/.demo
	$(BIN)/opweave run examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto

test-capture: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto tests/capture tests/core --ignore tests/capture/test_models.py

fuzz: $(VENV)/.dev
	$(BIN)/python -m tools.fuzz checkpoints $(FUZZ)
	$(BIN)/python -m tools.fuzz operators $(FUZZ)
	$(BIN)/python -m tools.fuzz programs --cases 10000 $(FUZZ)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/.dev
	$(BIN)/python tools/generate_index.py
	$(BIN)/python tools/generate_stubs.py

bench: $(VENV)/.demo $(VENV)/.distributed $(PEER)/.runtimes
	$(BIN)/python -m benchmarks $(BENCH) --peer $(PEER)/bin/python

parity: $(VENV)/.demo $(PEER)/.installed
	$(BIN)/python -m tools.parity --peer $(PEER)/bin/python $(PARITY)

coverage: $(VENV)/.demo $(PEER)/.installed
	$(BIN)/python tools/name_coverage.py --peer $(PEER)/bin/python

# PyTorch, in an environment of its own, with the transformers that opweave's has.
$(PEER)/.installed: $(VENV)/.demo
	test -x $(PEER)/bin/pip || $(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet torch==2.13.0 $$($(BIN)/pip freeze | grep '^transformers==')
	touch $@

# The other peers. OpenVINO's only further dependency is its telemetry.
$(PEER)/.runtimes: $(PEER)/.installed
	$(PEER)/bin/pip install --quiet onnx onnxscript onnxruntime rich
	$(PEER)/bin/pip install --quiet --no-deps openvino
	touch $@

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps accelerate psutil) # without PyTorch
	$(BIN)/python -m compileall -q src
	touch $@
