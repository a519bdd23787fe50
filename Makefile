# Each target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
NODE_SDKS := tests/node/node_modules/has-sdks

SOURCES := pyproject.toml hatch_build.py $(shell find admission backends capacity gateway -type f -not -name '*.pyc')

.PHONY: help demo test lint format docs fuzz contract contract-quick rig installs deploy-checks longrun bench bench-smoke

help: ## List the targets. ARGS="..." is passed on, and COMPILED=1 runs the wheel's compiled code
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1: \2/p' Makefile

ifdef COMPILED
ON_WHEEL := test contract contract-quick longrun bench
$(ON_WHEEL): build/wheel
$(ON_WHEEL): export PYTHONPATH := $(CURDIR)/build/wheel
$(ON_WHEEL): export PYTHONSAFEPATH := 1
$(ON_WHEEL): export PYTEST_ADDOPTS += -o pythonpath=
endif

demo: $(VENV)/has-weir ## Run the gateway over simulated replicas and traffic
	@exec $(BIN)/weir demo $(ARGS)

test: $(VENV)/has-dev-tools $(NODE_SDKS) ## Run the tests that need no vLLM
	$(BIN)/pytest --numprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/has-dev-tools ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev-tools ## Fix what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(VENV)/has-weir ## Write the JSON Schema and the manual's tables of settings
	$(BIN)/weir schema > docs/weir.schema.json
	$(BIN)/python -m gateway.config.reference docs/configuration.md

fuzz: $(VENV)/has-dev-tools ## Fuzz the parsers, for three minutes each
	@$(PIP) install atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

contract: $(VENV)/has-dev-tools $(NODE_SDKS) rig ## Test against real vLLM with a modelled GPU, and llama.cpp (Linux; installs 4 GB)
	PYTHON=$(PYTHON) tests/llamacpp/install.sh
	$(BIN)/pytest -m vllm -v $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks haproxy-race vllm)

contract-quick: $(VENV)/has-dev-tools $(NODE_SDKS) rig ## Run those of them that share two vLLM servers, in a few minutes
	$(BIN)/pytest -m 'vllm and not slow' -v $(ARGS)

installs: build/wheel ## Install from a wheel and from git, and run Weir from there
	$(BIN)/pytest -m installs -v $(ARGS)

deploy-checks: $(VENV)/has-dev-tools ## Check the Helm chart, Compose and the Dockerfile's steps
	tests/deploy/install.sh
	$(BIN)/pytest -m deploy -v $(ARGS)

longrun: $(VENV)/has-dev-tools ## Run the chaos and soak tests (Linux; about an hour), or one: ARGS="soak --minutes 5"
ifdef ARGS
	$(BIN)/python -m tests.longrun.$(ARGS)
else
	$(BIN)/python -m tests.longrun.chaos
	$(BIN)/python -m tests.longrun.chaos --rolling
	$(BIN)/python -m tests.longrun.chaos --rolling-replicas
	$(BIN)/python -m tests.longrun.chaos_outlier
	$(BIN)/python -m tests.longrun.soak
endif

bench: $(VENV)/has-dev-tools ## List the benchmarks, or run one: ARGS="scale --sections idle"
	@$(BIN)/python -m benchmarks $(ARGS)

bench-smoke: $(VENV)/has-dev-tools ## Check that each benchmark still runs, at its smallest size
	$(BIN)/python -m benchmarks.smoke $(ARGS)

rig:
	tests/rig/install.sh

# Built by way of the source distribution, as a release is, and unpacked.
build/wheel: $(SOURCES) | $(VENV)/has-dev-tools
	@echo "Compiling Weir into $@"
	@rm -rf $@ build/dist && mkdir -p build
	@WEIR_COMPILE=1 $(BIN)/python -m build --outdir build/dist > build/log 2>&1 || { cat build/log; exit 1; }
	@$(BIN)/python -m zipfile --extract build/dist/*.whl $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Weir needs Python 3.11 or later. Name one: make PYTHON=python3.11"; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/has-weir: pyproject.toml | $(BIN)/python
	@echo "Installing Weir into $(VENV)"
	@$(PIP) install --editable .
	@touch $@

$(VENV)/has-dev-tools: pyproject.toml | $(BIN)/python
	@echo "Installing Weir and its development tools into $(VENV)"
	@$(PIP) install --editable '.[dev]'
	@touch $@ $(VENV)/has-weir

# Without npm, the tests that need these are skipped.
$(NODE_SDKS): tests/node/package.json
	@if command -v npm > /dev/null; then \
		echo "Installing the Node SDKs into tests/node" && \
		npm install --prefix tests/node --loglevel error --no-package-lock --ignore-scripts \
			--no-audit --no-fund --no-update-notifier && touch $@; \
	fi
