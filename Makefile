PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: demo test faults lint install lock sbom wheels

demo: install
	$(BIN)/antrum demo

test: .venv/dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

faults: .venv/dev
	$(BIN)/pytest --long --capture no tests/end_to_end/test_faults.py tests/plugin/pipeline/test_state_machine.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

lock: .cache/tools
	.cache/tools/bin/uv pip compile --quiet pyproject.toml --extra video --extra postgresql --extra cluster \
		--python-version $(file < .python-version) --python-platform x86_64-manylinux_2_36 \
		--generate-hashes --no-annotate --custom-compile-command "make lock" --output-file requirements.lock

ENVIRONMENT ?= .venv
sbom: .cache/tools
	.cache/tools/bin/cyclonedx-py environment $(ENVIRONMENT) --output-file sbom.cdx.json

wheels: .cache/tools
	.cache/tools/bin/pip wheel --quiet --require-hashes --requirement requirements.lock --wheel-dir wheels
	.cache/tools/bin/pip wheel --quiet --no-deps . --wheel-dir wheels

# In an environment of their own, so that they are not in the SBOM.
.cache/tools:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet cyclonedx-bom uv

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/installed

# The HL7, FHIR and OpenID Connect peers, and the validators.
.cache/peers: $(wildcard testkit/peers/*)
	mkdir -p $@
	cp $^ $@
	cd $@ && npm ci --silent --ignore-scripts
	touch $@

# The viewer that the end-to-end tests open results in.
.cache/ohif/package:
	mkdir -p .cache/ohif
	cd .cache/ohif && npm pack --silent @ohif/app@3.13.2 && tar xzf ohif-app-3.13.2.tgz
