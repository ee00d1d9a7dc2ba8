PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null && echo $$name && break; done)
VENV := .venv
BIN := $(VENV)/bin
# pip compiles bytecode as it installs; without it Ray takes more than twice as long to start.
PIP := $(BIN)/python -m pip install --quiet --compile --constraint constraints.txt

.PHONY: install demo lint test-quick test test-full bench soak fuzz protos constraints

install: $(VENV)/installed

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "tagserve needs Python 3.11, 3.12 or 3.13."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing tagserve with Ray and TensorFlow; the first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/tagserve demo

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Other people's clients. tritonclient's pins clash with ours, and Ray would load pandas into every server.
$(VENV)-triton/installed: | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'tritonclient[http,grpc]==2.75.0' pandas pyarrow
	@touch $@

test-quick: lint
	$(BIN)/pytest -m 'not slow' -n 2 --dist loadgroup --ignore tests/server --ignore tests/cluster

test:
	@$(MAKE) --no-print-directory -j2 lint $(VENV)-triton/installed
	@# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile all this.
	@$(BIN)/python -m compileall -q serve_app deployments tests/support
	$(BIN)/pytest -m 'not slow' -n 2 --dist loadgroup --durations 20

test-full: test
	$(BIN)/pytest -m slow -n 2 --dist loadgroup --durations 20

protos: $(VENV)/installed-dev
	cd deployments/contract/protos && $(CURDIR)/$(BIN)/python -m grpc_tools.protoc -I. -o compiled.binpb *.proto

# Pins whatever is installed now, so run it after upgrading and testing.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools --exclude atheris --exclude tagserve > constraints.txt

# PHOTOS=folder uses your own JPEGs. Run these on a machine that is otherwise idle.
photos = $(if $(PHOTOS),--photos $(PHOTOS))

bench: install
	$(PIP) --editable '.[int8,video]'
	status=0; for name in race startup optimizations simulated_t4 tensors scaling bulk video cores lifecycle pipelines capture evaluate training_code $(if $(PHOTOS),scales); do \
		$(BIN)/python -m benchmarks.$$name $(photos) || status=1; done; exit $$status

soak: install
	$(BIN)/python -m benchmarks.soak $(photos)

SECONDS ?= 600
fuzz: $(VENV)/installed-dev
	$(PIP) atheris
	$(BIN)/python -m tests.fuzz -max_total_time=$(SECONDS)
