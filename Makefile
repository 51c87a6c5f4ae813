PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Stubs from this release import on every protobuf from 3.20; newer ones refuse older runtimes.
# It needs an old protobuf itself, so it lives in an environment of its own.
PROTO_VENV := .venv-proto
PROTOC = $(PROTO_VENV)/bin/python -m grpc_tools.protoc -I. \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) zo_fed/protocol/federation.proto
# With a GPU, pip's own choice of torch. Without one, the tested release. Override at will.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),torch,torch==2.13.0)

DOCKER_BUILD ?= docker build

.PHONY: demo test lint docs proto check-proto benchmark gpu options images pins deploy-check

demo: $(VENV)/.ready
	$(BIN)/zo-fed run --config configs/demo.yaml

test:
	$(MAKE) --jobs=2 --output-sync --no-print-directory lint check-proto docs
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Into site/. A broken link fails the build.
docs: $(VENV)/.ready
	$(BIN)/zensical build --strict

benchmark: $(VENV)/.ready
	$(BIN)/python -m benchmarks.speed

# Needs no network, so it installs nothing: it uses the environment that is there.
gpu: RUN = $(if $(wildcard $(VENV)/.ready),$(BIN)/python,$(PYTHON))
gpu:
	$(RUN) -m pytest -m gpu tests/test_devices.py tests/test_process_groups.py
	$(RUN) -m benchmarks.speed --device cuda
	$(RUN) -m benchmarks.memory --device cuda --only RGE
	$(RUN) -m benchmarks.memory --device cuda --only rounded --shape opt-13b --no-inference

options: $(VENV)/.ready
	$(BIN)/python docs/options.py > docs/options.md

images: BUILD = $(DOCKER_BUILD) --file deploy/docker/Dockerfile --build-arg COMMIT=$$(git rev-parse HEAD)
images:
	$(BUILD) --target master --tag zo-fed-master .
	$(BUILD) --target full --tag zo-fed .

pins: $(VENV)/.ready
	$(BIN)/python deploy/docker/pin.py

# As root, with the tools that docs/deployment.md lists.
deploy-check: $(VENV)/.ready
	$(BIN)/pytest -m deploy

proto: $(PROTO_VENV)/.ready
	$(call PROTOC,.)

check-proto: $(PROTO_VENV)/.ready
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call PROTOC,$$fresh) && \
	for stub in $$fresh/zo_fed/protocol/*; do \
		cmp $$stub zo_fed/protocol/$${stub##*/} || { echo "run: make proto"; exit 1; }; \
	done

$(VENV)/.ready: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

$(PROTO_VENV)/.ready:
	$(PYTHON) -m venv $(PROTO_VENV)
	$(PROTO_VENV)/bin/pip install --quiet grpcio-tools==1.62.3
	touch $@
