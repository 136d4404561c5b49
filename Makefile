# `make run` and `make test` set up all that they need in .venv.
# To choose the releases: make run PYTHON=python3.12 TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

# A stamp marks a finished installation. Its name depends on TORCH, so another choice installs again.
CHOICE := $(firstword $(shell echo '$(TORCH)' | cksum))
FOR_RUN := $(VENV)/installed-run-$(CHOICE)
FOR_TEST := $(VENV)/installed-test-$(CHOICE)

# The kernels must compile under the oldest and the newest supported Triton, which exists for Linux only.
ifeq ($(shell uname -s),Linux)
OLDEST_TRITON := $(VENV)/triton-3.6.0
NEWEST_TRITON := $(VENV)/triton-3.9.0
test: export HOTLOOP_TEST_TRITONS := $(CURDIR)/$(OLDEST_TRITON):$(CURDIR)/$(NEWEST_TRITON)
endif

.PHONY: run test

run: $(FOR_RUN)
	$(BIN)/hotloop demo

test: $(FOR_TEST) $(OLDEST_TRITON) $(NEWEST_TRITON)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'hotloop needs Python 3.11 or later. Name one, as in: make run PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(FOR_RUN): pyproject.toml | $(BIN)/pip
	rm -f $(VENV)/installed-*
	$(INSTALL) '$(TORCH)' --editable .
	touch $@

$(FOR_TEST): $(FOR_RUN)
	$(INSTALL) '$(TORCH)' --editable '.[dev]'
	touch $@

$(VENV)/triton-%: | $(BIN)/pip
	rm -rf $@.partial
	$(INSTALL) --no-deps --no-compile --target $@.partial triton==$*
	mv $@.partial $@
