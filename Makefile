# Every target does its own set-up. The lab needs root, so those steps use sudo where they must.
BIN := $(CURDIR)/.venv/bin
LAUNCHER ?= torchrun
NP ?= 6
PYTHON ?= python3
AS_ROOT := $(if $(filter 0,$(shell id -u)),,$(if $(shell command -v sudo),sudo --preserve-env=CI --preserve-env=GPUFAB_LAB))
PYTEST := $(BIN)/python -m pytest

# The lab that tests and the demo use. `test-lab` also uses the one whose number is 10 higher.
export GPUFAB_LAB ?= 0
LANES_AT_ONCE ?= 2
# tests/plan.py says which tests are in each lane of `test-lab` and each part of `test-all`.
PARTS = $(shell $(BIN)/python tests/plan.py)
LAB_PYTEST := $(PYTEST) -p no:cacheprovider -p tests.selection $(PYTEST_FLAGS)
BY_TARGET := --no-print-directory --output-sync=target

.PHONY: test test-main test-lab test-lab-1 test-lab-2 test-all test-parts test-lowest test-gpu
.PHONY: lint unit unit-controller unit-agent unit-agent-3.8 simulation demo bench

# The lab run comes first, so that the rest runs while it fills the lab's cache.
test: .venv/ready
	$(MAKE) $(BY_TARGET) --jobs=2 test-main lint unit-controller unit-agent-3.8 simulation

test-main: .venv/ready
	$(AS_ROOT) $(LAB_PYTEST) tests/lab/test_tutorial.py

test-lab: .venv/ready
	$(MAKE) $(BY_TARGET) --jobs=$(LANES_AT_ONCE) --keep-going test-lab-1 test-lab-2

test-lab-1: .venv/ready
	$(AS_ROOT) $(LAB_PYTEST) tests/lab --lane=1

test-lab-2: .venv/ready
	GPUFAB_LAB=$$((($(GPUFAB_LAB) + 10) % 100)) $(AS_ROOT) $(LAB_PYTEST) tests/lab --lane=2

# One part after another, since they use the same lab.
test-all: lint unit
	$(MAKE) --jobs=1 --keep-going test-lowest $(addprefix test-all-,$(PARTS))

test-all-%: .venv/ready
	$(AS_ROOT) $(LAB_PYTEST) tests/lab tests/cuda --part=$*

test-parts: .venv/ready
	@echo $(addprefix test-all-,$(PARTS))

# The parts that depend most on other packages, with the lowest versions that setup.cfg allows.
test-lowest: .venv-lowest/ready
	.venv-lowest/bin/python -m pytest -q -p no:cacheprovider $(addprefix tests/unit/test_,cli.py host_keys.py ssh_routes.py streams.py)
	$(AS_ROOT) .venv-lowest/bin/python -m pytest -p no:cacheprovider -m 'not heavy' $(addprefix tests/lab/blank/test_,access.py credentials.py jump.py)

# It installs nothing, so that it runs without a network. PYTHON must have a CUDA build of torch.
test-gpu:
	$(PYTHON) -B -m tests.gpu

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/ready
	$(MAKE) --jobs=2 unit-controller unit-agent unit-agent-3.8 simulation

unit-controller: .venv/ready
	$(PYTEST) -q tests/unit

# `make test` leaves this out, since its lab hosts run the agent under a newer Python than 3.8.
unit-agent: .venv/ready
	$(PYTEST) -q -p no:cacheprovider tests/node

unit-agent-3.8: .venv-3.8/ready
	.venv-3.8/bin/python -m pytest -q -p no:cacheprovider tests/node

simulation: .venv/ready
	$(PYTEST) -q -p no:cacheprovider tests/sim

demo: .venv/ready
	$(AS_ROOT) sh scripts/demo.sh '$(BIN)' '$(LAUNCHER)' '$(NP)'

bench: .venv/ready .venv-peers/ready
	$(AS_ROOT) $(BIN)/python -m benchmarks $(BENCH)

.venv-peers/ready: benchmarks/peers.txt | .venv/ready
	$(BIN)/python -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

.venv-lowest/ready: setup.cfg | .venv/ready
	$(BIN)/python -m venv --clear .venv-lowest
	sed -n '/^install_requires/,/^$$/s/^ *\([a-z0-9]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt --editable '.[dev]'
	touch $@

.venv/ready: setup.cfg scripts/venv.sh
	sh scripts/venv.sh

.venv-3.8/ready: scripts/venv-3.8.sh | .venv/ready
	sh scripts/venv-3.8.sh
