PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: setup demo test test-slow lint constraints

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/orchestrator sweep experiment=digits sweep.trials=16 \
		'optim.lr=tag(log,interval(1e-4,1e-1))' model.dropout=0,0.25,0.5
	@echo "To open the MLflow UI on these runs: $(BIN)/orchestrator ui"

# Under PYTHONDONTWRITEBYTECODE, each command that the tests start would compile the package again.
test: MARKERS := not slow
test-slow: MARKERS := slow
test test-slow: setup
	$(BIN)/python -m compileall -q orchestrator scripts
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(MARKERS)'

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds now.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > constraints.txt
