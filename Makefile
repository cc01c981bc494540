PYTHON ?= python3
VENV ?= .venv
PEER ?= .venv-peer
WHEEL ?= .venv-wheel
LINKED ?= .venv-linked
BIN := $(VENV)/bin

.PHONY: demo test test-wheel test-peer fuzz lint stubs bench bench-growth bench-serving parity coverage libraries

demo: $(VENV)/.demo
	$(BIN)/opweave run examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto

# What reads CPython's internals, tested on an installed wheel.
INTERNALS = tests/capture tests/core tests/autograd tests/export tests/multiprocessing \
	tests/test_interrupts.py tests/operators/test_resizing.py tests/operators/test_sharing.py \
	--ignore tests/capture/test_models.py

test-wheel:
	test -x $(WHEEL)/bin/pip || $(PYTHON) -m venv $(WHEEL)
	$(WHEEL)/bin/pip install --quiet ".[test,scipy,onnx]"
	$(WHEEL)/bin/python -m pytest -q -n auto $(INTERNALS)

# A short comparison with PyTorch itself. `parity` and `libraries` are the long ones.
test-peer: $(VENV)/.dev $(PEER)/.installed
	$(BIN)/python -m tools.parity --peer $(PEER)/bin/python --only bert llama resnet t5 whisper
	$(BIN)/python -m tools.libraries --peer $(PEER)/bin/python --only pipelines --cases tiny_models

fuzz: $(VENV)/.dev
	$(BIN)/python -m tools.fuzz checkpoints $(FUZZ)
	$(BIN)/python -m tools.fuzz operators $(FUZZ)
	$(BIN)/python -m tools.fuzz programs --cases 10000 $(FUZZ)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/check_types.py
	$(BIN)/lint-imports

stubs: $(VENV)/.dev
	$(BIN)/python tools/generate_index.py
	$(BIN)/python tools/generate_stubs.py

bench: $(VENV)/.demo $(VENV)/.distributed $(PEER)/.runtimes
	$(BIN)/python -m benchmarks $(BENCH) --peer $(PEER)/bin/python

bench-growth: $(VENV)/.dev
	$(BIN)/python -m benchmarks.growth $(GROWTH)

bench-serving: $(VENV)/.serve $(PEER)/.installed
	$(BIN)/pip install --quiet psutil
	$(PEER)/bin/pip install --quiet $$($(BIN)/pip freeze | grep -iE '^(fastapi|gunicorn|uvicorn)')
	$(BIN)/python benchmarks/serving.py --peer $(PEER)/bin/python

parity: $(VENV)/.demo $(PEER)/.installed
	$(BIN)/python -m tools.parity --peer $(PEER)/bin/python $(PARITY)

coverage: $(VENV)/.demo $(PEER)/.installed
	$(BIN)/python tools/name_coverage.py --peer $(PEER)/bin/python

libraries: $(LINKED)/.libraries $(PEER)/.libraries
	$(LINKED)/bin/python -m tools.libraries --peer $(PEER)/bin/python \
		--peer-path $(PEER)/libraries/site-packages $(LIBRARIES)

# As a user would install them: the link keeps pip from fetching PyTorch.
$(LINKED)/.libraries: pyproject.toml
	test -x $(LINKED)/bin/pip || $(PYTHON) -m venv $(LINKED)
	$(LINKED)/bin/pip install --quiet --editable .
	$(LINKED)/bin/opweave link
	$(LINKED)/bin/pip install --quiet sentence-transformers datasets peft einops timm torchvision==0.28.*
	touch $@

# The same releases, in a folder apart, since transformers behaves otherwise beside torchvision.
$(PEER)/.libraries: $(LINKED)/.libraries $(PEER)/.installed
	rm -rf $(PEER)/libraries
	$(PEER)/bin/pip install --quiet --no-deps --target $(PEER)/libraries/site-packages \
		$$($(LINKED)/bin/pip freeze --exclude torch --exclude opweave --exclude llvmlite)
	touch $@

# PyTorch, in an environment of its own, with the transformers that opweave's has.
$(PEER)/.installed: $(VENV)/.demo
	test -x $(PEER)/bin/pip || $(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet torch==2.13.0 pillow $$($(BIN)/pip freeze | grep '^transformers==')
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
