# Each target sets up what it needs in $(VENV). Example: make demo ARGS="--recipe mxfp8"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
# The release that the project is tested with, and the Triton that it was made for.
TORCH := torch==2.13.0
TRITON := 'triton==3.7.1; sys_platform == "linux"'
# Compilers allocate and free all the time, so glibc keeps freed memory and uses huge pages.
MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4096:glibc.malloc.top_pad=16777216
MALLOC := $(MALLOC):glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456

.PHONY: demo test lint report

demo: $(VENV)/installed-try
	$(BIN)/lineal try $(ARGS)

test: $(VENV)/installed-test
	GLIBC_TUNABLES=$(MALLOC) OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Rewrites the docs' tables and plots from docs/results. It needs no GPU.
report: $(VENV)/installed-test
	$(BIN)/python scripts/report.py $(ARGS)

$(VENV)/installed-test: PINS := $(TRITON)

$(VENV)/installed-%: pyproject.toml Makefile | $(BIN)/pip
	$(INSTALL) $(TORCH) $(PINS) --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
