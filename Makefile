MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# Further flags for `engine serve`, pytest or build.
ARGS ?=

PROJECTS := pyproject.toml hatch_build.py $(wildcard plugins/*/pyproject.toml)

.PHONY: serve test evidence lint wheels

serve: $(VENV)/.ready
	$(VENV)/bin/engine serve $(MODEL) $(ARGS)

# pytest and the linters run as modules, because pip adds no script for one that lies beside a borrowed PyTorch.
test: $(VENV)/.ready-dev
	$(VENV)/bin/python -P -m pytest --numprocesses 2 --dist worksteal $(ARGS)

evidence: $(VENV)/.ready-dev
	$(VENV)/bin/python scripts/evidence.py $(ARGS)

lint: $(VENV)/.ready-dev
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/python -c "from importlinter.cli import lint_imports_command as main; main()"

wheels: $(VENV)/.ready-dev
	for project in . plugins/*; do ENGINE_RELEASE=1 $(VENV)/bin/python -m build --wheel --outdir dist $(ARGS) $$project || exit; done

$(VENV)/.ready: $(PROJECTS)
	$(PYTHON) scripts/setup_env.py $(VENV)
	touch $@

$(VENV)/.ready-dev: $(PROJECTS) tests/packers.txt
	$(PYTHON) scripts/setup_env.py $(VENV) --dev
	touch $@ $(VENV)/.ready
