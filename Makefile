PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo reference test test-builds test-install test-kernels test-network install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

# The generated pages, and the pin of the public interface.
reference: $(INSTALLED)
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tests.released.test_interface

# The kernels under sanitizers, on NEON and on emulated AVX-512. See docs/layout.md for the packages that this needs.
test-builds: $(INSTALLED)
	$(BIN)/pytest -q tests/ops/test_oracle.py --build sanitized --build neon --build emulated-avx512

# Installing with no compiler, and running on the oldest transformers. Needs a package index.
test-install: $(INSTALLED)
	$(BIN)/pytest -q tests/install -m install

# The Triton kernels on every case of the oracle, and compiled at their largest sizes. Needs no GPU.
test-kernels: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/cuda -m kernels --numprocesses auto --maxprocesses 4

# Federations that are killed, traced, and split over network namespaces. Needs nginx, strace, iproute2 and root.
test-network: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/federated -m network

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/nestling/ops/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
