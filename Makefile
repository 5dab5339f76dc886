PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed
GENERATOR := .venv-proto/.installed
CUDA_INSTALLED := .venv-cuda/.installed
# A CUDA build of torch and its Triton, for the rehearsal. They take the place of the two in constraints.txt.
CUDA_PINS := torch==2.14.1 triton==3.8.0
# The tests start hundreds of processes, which should neither fight for cores nor each compile the source anew.
TEST_ENV := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
NPM_CLIENTS := @openai/codex @anthropic-ai/claude-code ai @ai-sdk/openai @ai-sdk/anthropic zod
PROTOC = .venv-proto/bin/python -m grpc_tools.protoc -I proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) proto/stagewise_proto/v1/*.proto

.PHONY: install serve test test-slow simulate lint proto proto-check bench chaos fuzz clients models images gpu-check gpu-rehearsal

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard kernels/stagewise_kernels/cpu/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f kernels/stagewise_kernels/cpu/*.so
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: $(INSTALLED)
	$(BIN)/stagewise serve $(MODEL) $(ARGS)

# Tests often wait for a timeout or a restart, so three workers keep two cores busy.
test: $(INSTALLED)
	$(TEST_ENV) $(BIN)/pytest -n 3 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(TEST_ENV) $(BIN)/pytest -n 2 --dist worksteal -m slow --timeout 900 $(ARGS)
	$(MAKE) gpu-rehearsal ARGS=

simulate: $(INSTALLED)
	SIMULATION_EVENTS=10000000 $(BIN)/pytest -n auto --timeout 0 -rP -k test_simulation tests/router/test_scheduler.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry  # OpenVINO brings it, and works without it.
	$(BIN)/python benchmarks/cpu.py $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python benchmarks/chaos.py $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(TEST_ENV) $(BIN)/python tests/fuzz/run_atheris.py $(ARGS)

clients: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[clients]'
	npm install --prefix build/clients --no-audit --no-fund $(NPM_CLIENTS)
	$(BIN)/pytest tests/clients/check_*.py $(ARGS)

models: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps mlx-vlm==0.7.10  # The reference for Kimi K3's images needs none of its extras.
	$(TEST_ENV) $(BIN)/pytest -rP --timeout 1800 tests/parity/check_*.py $(ARGS)

# Builds the images with Docker or Podman, and runs clusters from them. docs/deploy.md lists its variables.
images: $(INSTALLED)
	$(TEST_ENV) $(BIN)/pytest --durations 0 tests/deploy/check_images.py $(ARGS)

# Installs nothing, so that it runs offline in any environment that has the dependencies.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

$(CUDA_INSTALLED): pyproject.toml constraints.txt Makefile
	test -x .venv-cuda/bin/pip || $(PYTHON) -m venv .venv-cuda
	grep -v -e '^torch==' -e '^triton==' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/python deploy/requirements.py > .venv-cuda/requirements.txt
	.venv-cuda/bin/pip install --quiet --constraint .venv-cuda/constraints.txt \
		--requirement .venv-cuda/requirements.txt $(CUDA_PINS) pytest pytest-timeout pytest-xdist
	touch $@

# The real CUDA host code, on a device that computes nothing. It needs no GPU.
gpu-rehearsal: $(CUDA_INSTALLED)
	OMP_NUM_THREADS=1 TEST_DEVICE=cuda:0 tests/rehearsal/on-null-device \
		pytest tests/rehearsal --confcutdir tests/rehearsal -n 2 --dist loadgroup --timeout 900 $(ARGS)

# This generator's output imports on every protobuf that we support; newer ones pin their own run time.
$(GENERATOR):
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@

proto: $(GENERATOR)
	$(call PROTOC,proto)

proto-check: $(GENERATOR)
	rm -rf build/proto && mkdir -p build/proto
	$(call PROTOC,build/proto)
	diff -r -x __init__.py -x __pycache__ -x '*.proto' build/proto/stagewise_proto/v1 proto/stagewise_proto/v1 \
		|| { echo "The generated code is out of date: run 'make proto'."; exit 1; }
