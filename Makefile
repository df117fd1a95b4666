BIN := .venv/bin
NATS := PERDURE_NATS_SERVER="$$(sh scripts/nats-server.sh)" && export PERDURE_NATS_SERVER

export PERDURE_APP ?= examples/refunds
MORE_FILES := $(strip $(if $(CLUSTER),deploy/compose.cluster.yaml) $(wildcard $(PERDURE_APP)/compose.extra.yaml))
# Given any file, Compose no longer looks for the override by itself. That is for one server.
OVERRIDE := $(if $(CLUSTER),,$(wildcard compose.override.y*ml))
COMPOSE := docker compose $(if $(MORE_FILES),$(addprefix -f ,compose.yaml $(MORE_FILES) $(OVERRIDE)))

.PHONY: demo claims up test tools soak chaos upgrade-test bench bench-peers bench-scale lint lock

demo: .venv/.installed
	@$(NATS) && $(BIN)/perdure demo

claims: .venv/.installed
	@$(NATS) && cd examples/claims && ../../$(BIN)/perdure dev app.py:app --run "uvicorn web:api --port 8000"

up: .venv/.installed
	$(BIN)/perdure secure "$(PERDURE_APP)/app.py:app" \
		|| { echo "Nothing was changed. What the app imports must also be installed in .venv/."; exit 1; }
	$(COMPOSE) up --build --wait $(UP)

# The tests start hundreds of processes, which should not each compile the source again.
test:
	$(MAKE) --jobs 2 lint tools
	$(NATS) && PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist worksteal

tools:
	sh scripts/test-tools.sh

soak: .venv/.installed
	cd tests && ../$(BIN)/python -m simulation.seeded 1 10000

# The power cut needs root, to mount a file system.
chaos: .venv/.installed
	$(NATS) && cd tests && ../$(BIN)/python -m chaos.run 1 && ../$(BIN)/python -m chaos.run 3 \
		&& ../$(BIN)/python -m chaos.partition && ../$(BIN)/python -m chaos.outage && ../$(BIN)/python -m chaos.power_cut

# Needs the git history. 91022bb is release 0.1.
upgrade-test: .venv/.installed
	$(NATS) && release="$$(sh scripts/install-release.sh 91022bb)" \
		&& cd tests && ../$(BIN)/python -m release.upgrade v0_1 "$$release"

bench: bench-peers bench-scale

# Needs root, for its loopback-only network namespace, and what benchmarks/peers/setup.sh names.
bench-peers: export PEERS_HOME ?= $(CURDIR)/.tools/peers
bench-peers:
	sh benchmarks/peers/setup.sh
	$(NATS) && python3 benchmarks/peers/compare.py \
		&& python3 benchmarks/peers/compare.py --engines perdure:cluster --rounds 1

bench-scale: .venv/.installed
	$(NATS) && for name in recovery turns waiting growth limits lives; do $(BIN)/python benchmarks/$$name.py || exit; done

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. The lock names versions only, so it works with any package index.
lock:
	uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o requirements.lock

.venv/.installed: requirements.lock pyproject.toml
	sh scripts/venv.sh
	touch $@
