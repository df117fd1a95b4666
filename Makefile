BIN := .venv/bin
NATS := PERDURE_NATS_SERVER="$$(sh scripts/nats-server.sh)" && export PERDURE_NATS_SERVER

.PHONY: demo test soak chaos lint lock

demo: .venv/.installed
	@$(NATS) && $(BIN)/perdure demo

test: lint
	$(NATS) && $(BIN)/pytest -n 3

soak: .venv/.installed
	cd tests && ../$(BIN)/python -m simulation.seeded 1 10000

chaos: .venv/.installed
	$(NATS) && cd tests && ../$(BIN)/python -m chaos.run 1 && ../$(BIN)/python -m chaos.run 3 \
		&& ../$(BIN)/python -m chaos.outage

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
