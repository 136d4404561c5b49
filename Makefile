# `make run` and `make test` set up all that they need in .venv.
# They take the newest releases. For the oldest: make test PYTHON=python3.12 TORCH=torch==2.11.0 VENV=.venv-oldest
PYTHON ?= python3
TORCH ?= torch

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

# A stamp marks a finished installation. Its name depends on TORCH, so another choice installs again.
CHOICE := $(firstword $(shell echo '$(TORCH)' | cksum))
FOR_RUN := $(VENV)/installed-run-$(CHOICE)
FOR_TEST := $(VENV)/installed-test-$(CHOICE)

.PHONY: run test

run: $(FOR_RUN)
	$(BIN)/hotloop demo

test: $(FOR_TEST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo 'hotloop needs Python 3.12 or later. Name one, as in: make run PYTHON=python3.15' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(FOR_RUN): pyproject.toml | $(BIN)/pip
	rm -f $(VENV)/installed-*
	$(INSTALL) '$(TORCH)' --editable .
	touch $@

$(FOR_TEST): $(FOR_RUN)
	$(INSTALL) '$(TORCH)' --editable '.[dev]'
	touch $@
