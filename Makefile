PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PEERS := .work/peers
PARALLEL := --numprocesses 2 --dist loadfile

export ORT_DISABLE_TELEMETRY := 1

.PHONY: run gpu test test-real soak lint wheels bench bench-width bench-gpu

# Serve the bundled model, or others: make run ARGS="model.onnx --port 9000"
run: $(VENV)/.serve
	$(BIN)/convserve serve $(ARGS)

# Lay the CUDA build over onnxruntime, whose files have the same names. onnxruntime stays on pip's list, or the next
# install of an extra would bring it back.
gpu: $(VENV)/.serve
	$(BIN)/pip uninstall --quiet --yes onnxruntime-gpu
	$(INSTALL) "$$(sed -n 's/^onnxruntime==/onnxruntime-gpu[cuda,cudnn]==/p' constraints.txt)"

# The tests that need no data and no model hub.
test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The tests on real images and pretrained models.
test-real: $(VENV)/.dev
	$(BIN)/pytest -m real_data $(PARALLEL) $(ARGS)

# Overload, memory, response times and the longest runs on real data. Run it on an otherwise idle machine.
soak: $(VENV)/.dev
	$(BIN)/pytest -m soak -s $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Whether every platform and Python that we name can install from wheels alone.
wheels: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" .ci/wheels

# The race against the peers, or some rows of it: make bench ARGS="tiny photo". Needs Linux and wrk.
bench: $(VENV)/.dev $(PEERS)/.installed
	PYTHONPATH=loadtests $(BIN)/python -m benchmarks.serving --peers $(PEERS) $(ARGS)

# convserve alone, through each way in and on each kind of input. `make bench` unpacks its data.
bench-width: $(VENV)/.dev
	PYTHONPATH=loadtests $(BIN)/python -m benchmarks.serving.interfaces $(ARGS)

# Parity and speed on a GPU: make bench-gpu ARGS=JPEG_FOLDER. docs/gpu.md has the set-up.
bench-gpu: $(VENV)/.dev
	PYTHONPATH=loadtests $(BIN)/python -m benchmarks.serving.gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.serve

$(PEERS)/.installed: loadtests/benchmarks/serving/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@
