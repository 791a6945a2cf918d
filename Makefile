PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-windows lint

demo: $(VENV)/.demo
	$(BIN)/opforge report
	$(BIN)/python examples/demo.py $(if $(TEXT),--text "$$TEXT")

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

WINDOWS_TESTS := tests/ops tests/formats tests/stress tests/released tests/test_torch_private.py \
	tests/integrations/test_load_planner.py tests/csrc/test_cuda_compiles.py::test_compact_state \
	$(addprefix tests/op_builder/,cache/test_any_system.py toolchains/test_zig.py) \
	$(addprefix tests/op_builder/header_free/test_,calls.py operators.py kernel_numbers.py) \
	$(addprefix --ignore=tests/ops/,backward state drivers/mps drivers/test_cuda_driver.py options/test_shared_options.py) \
	$(addprefix --ignore=tests/ops/test_,as_torch.py muon.py schedule_free.py tables.py)

test-windows: $(VENV)/.dev
	PYTHON=$(BIN)/python tests/windows/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(WINDOWS_TESTS) -k "not foreach" $(PYTEST_ARGS)
	$(BIN)/python -m pytest --wine tests/windows

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	@# timm lies apart: the tests need only its optimizers, and the rest would need a torchvision for this very torch.
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/peers timm
	touch $@
