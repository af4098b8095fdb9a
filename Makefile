# Each target installs what it needs into .venv. See docs/development.md.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PINS := pyproject.toml constraints.txt

.PHONY: demo test lint test-matrix test-versions test-install clean
.NOTPARALLEL:

demo: .venv/.megatron
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest --require nemo3 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-matrix: .venv/.nox
	$(BIN)/nox --tags matrix

test-versions: .venv/.nox
	$(BIN)/nox --tags versions

test-install: .venv/.nox
	$(BIN)/nox --sessions install

clean:
	rm -rf .venv .nox build dist demo-output

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11+: set PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	@touch $@

.venv/.megatron: .venv/.created requirements/torch.txt requirements/megatron.txt $(PINS)
	$(INSTALL) -r requirements/torch.txt
	$(INSTALL) -r requirements/megatron.txt --editable '.[wandb]'
	@touch $@

.venv/.test: .venv/.megatron requirements/nemo3.txt
	$(INSTALL) -r requirements/megatron.txt -r requirements/nemo3.txt --editable '.[dev,dashboard]'
	@touch $@

.venv/.lint: .venv/.megatron
	$(INSTALL) --editable '.[lint]'
	@touch $@

.venv/.nox: .venv/.created constraints.txt
	$(INSTALL) nox
	@touch $@
