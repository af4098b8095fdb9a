# Each target installs what it needs by itself. See docs/development.md.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NOX := .nox/runner/bin/nox
MINIO := .nox/servers/bin/minio
SLOW := tests/cli/test_bench.py tests/nemo_plugin/test_nemo3.py tests/adapters
LONG := tests/cli/test_bench.py::test_two_ranks_give_every_ratio_as_json tests/cloud/test_interrupts.py
LONG += tests/cli/doctor/real_trainers.py
CEPH := ceph-mon ceph-osd ceph-mds ceph-fuse ceph-common fuse3
PINS := pyproject.toml constraints.txt
debian_packages = dpkg --status $(1) > /dev/null 2>&1 || { apt-get update && apt-get install --yes --no-install-recommends $(1); }

.PHONY: demo demo-local test lint test-matrix test-versions test-install clean
.PHONY: test-slow test-cloud test-long test-cephfs test-gpu benchmarks ceph
.NOTPARALLEL:

demo: .venv/.megatron
	$(BIN)/python examples/demo.py $(ARGS)

demo-local: $(NOX)
	$(NOX) --sessions demo-local -- $(ARGS)

# These three share out the tests of .venv. Only test-cloud needs a program besides Python.
test: .venv/.test
	$(BIN)/python -m pytest --require torchao -m "not cloud" $(addprefix --ignore ,$(SLOW)) $(ARGS)

test-slow: .venv/.test
	$(BIN)/python -m pytest --require nemo3 -m "not cloud" $(SLOW) $(addprefix --deselect ,$(LONG)) $(ARGS)

test-cloud: .venv/.test $(MINIO)
	$(BIN)/python -m pytest --require cloud -m cloud $(addprefix --deselect ,$(LONG)) $(ARGS)

test-long: .venv/.test $(NOX) $(MINIO)
	$(BIN)/python -m pytest --require cloud $(LONG) $(ARGS)
	$(NOX) --sessions long -- $(ARGS)

test-cephfs: $(NOX) ceph
	$(NOX) --sessions cephfs -- $(ARGS)

# The compiler and libaio are for DeepSpeed's writer.
benchmarks: $(NOX) $(MINIO) ceph
	$(call debian_packages,g++ libaio-dev)
	$(NOX) --sessions benchmarks -- $(ARGS)

ceph:
	@test "$$(id -u)" = 0 -a -c /dev/fuse || { echo "Mounting CephFS needs root and /dev/fuse" >&2; exit 1; }
	$(call debian_packages,$(CEPH))

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In your own Megatron environment: it installs nothing.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

test-matrix: $(NOX) $(MINIO)
	$(NOX) --tags matrix

test-versions: $(NOX)
	$(NOX) --tags versions

test-install: .venv/.test $(NOX)
	$(NOX) --sessions install
	$(BIN)/python -m pytest tests/install/run_readme.py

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
	$(INSTALL) -r requirements/megatron.txt -r requirements/nemo3.txt torchao --editable '.[dev,dashboard,cloud]'
	@touch $@

.venv/.lint: .venv/.megatron
	$(INSTALL) --editable '.[lint]'
	@touch $@

# Apart from .venv, because nox and NeMo need different releases of `packaging`.
$(NOX): constraints.txt
	$(PYTHON) -m venv .nox/runner
	.nox/runner/bin/python -m pip install --quiet --constraint constraints.txt nox
	@touch $@

# The S3 server of the tests: conda-forge's build, or else the one on the PATH.
$(MINIO):
	@command -v micromamba > /dev/null || command -v minio > /dev/null || \
		{ echo "These tests need an S3 server: put micromamba or minio on the PATH" >&2; exit 1; }
	if command -v micromamba > /dev/null; then micromamba create -q -y -p $(CURDIR)/.nox/servers -c conda-forge minio-server; \
	else mkdir -p $(@D) && ln -s "$$(command -v minio)" $@; fi
