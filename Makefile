PYTHON ?= python3
BIN = .venv/bin
# The test install leaves each module to be compiled when first imported, so the result must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all test-quick lint gpu-check

serve: .venv/.installed
	$(BIN)/bentoml serve service:Service $(ARGS)

test: .venv/.installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not exhaustive" $(ARGS)

test-all: .venv/.installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-quick: .venv/.installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow and not exhaustive" $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing and needs no network: only torch, transformers, triton, numba and pytest.
gpu-check: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check: torch finds no GPU')"
	$(PYTHON) -m benchmarks.gpu_check

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# pip takes torch from wherever it has been told to. uv is minutes quicker at the rest.
.venv/.installed-test: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt torch uv
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable '.[test]'
	touch .venv/.installed $@
