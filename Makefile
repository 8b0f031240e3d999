PYTHON ?= python3
EXTRAS ?=
BIN := .venv/bin

# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# More processes than a small machine has cores, because tests mostly wait.
XDIST_FLAGS := --numprocesses 4 --dist loadgroup --no-loadscope-reorder

comma := ,
EXTRA_NAMES := $(sort $(subst $(comma), ,$(EXTRAS)))

.PHONY: install run lint test test-all faults bench bench-bulk bench-gpu bench-service env constraints

install: .venv/.installed $(EXTRA_NAMES:%=.venv/.installed-%)

run: install
	exec $(BIN)/captiond serve $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(XDIST_FLAGS)

test-all: test .venv/.installed-transformers .venv/.installed-train
	$(BIN)/pytest $(XDIST_FLAGS) -m heavy

faults: .venv/.installed-dev
	$(BIN)/python -m benchmarks.chaos

# DATA is a directory with images/ and a COCO-format captions.json. MODEL, if set, is the output of
# `captiond train compact`. The last step needs the servers that test-all needs.
bench: $(addprefix .venv/.installed-,dev bench transformers train) .venv-openvino/.installed
	$(if $(DATA),,$(error DATA is required: make bench DATA=DIRECTORY))
	$(BIN)/python -m benchmarks.throughput $(DATA) --openvino-env .venv-openvino
	$(BIN)/python -m benchmarks.latency $(DATA) --openvino-env .venv-openvino
	$(BIN)/python -m benchmarks.decoding $(DATA)
	$(BIN)/python -m benchmarks.memory $(DATA)
	$(BIN)/python -m benchmarks.large_jobs
	$(BIN)/python -m benchmarks.polling $(DATA)
	$(BIN)/python -m benchmarks.input_scaling
	$(BIN)/python -m benchmarks.trained_model $(DATA) $(MODEL)
	$(BIN)/python -m benchmarks.service_overhead

bench-bulk: .venv/.installed-dev .venv/.installed-bench
	$(if $(DATA),,$(error DATA is required: make bench-bulk DATA=DIRECTORY))
	$(BIN)/python -m benchmarks.bulk $(DATA)
	$(BIN)/python -m benchmarks.incremental_scan

bench-gpu: .venv/.installed-dev .venv/.installed-transformers
	$(if $(DATA),,$(error DATA is required: make bench-gpu DATA=DIRECTORY))
	$(BIN)/python -m benchmarks.gpu $(DATA) $(ARGS)

bench-service: .venv/.installed-dev
	$(BIN)/python -m benchmarks.worker_scaling
	$(BIN)/python -m benchmarks.webhooks
	$(BIN)/python -m benchmarks.dashboard

# Writes .env for docker-compose.yml.
env:
	$(PYTHON) deploy/write_env.py

# Run after a change to the dependencies in pyproject.toml. Needs uv.
constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "captiond needs Python 3.11 or newer; select one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@

.venv-openvino/.installed: benchmarks/openvino-requirements.txt
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --requirement $<
	.venv-openvino/bin/pip uninstall --yes torchvision  # unused, and it may not match torch's build
	touch $@
