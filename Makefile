BIN := .venv/bin
INSTALLED := .venv/.installed
# Each test takes one thread. A file stays in one process, since its tests share runs.
# tests/conftest.py orders the files.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# The tests start many processes, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint quick bench gpu docs bubblewrap chromium

install: $(INSTALLED)

$(INSTALLED): install.sh pyproject.toml constraints.txt
	bash install.sh
	touch $@

demo: $(INSTALLED)
	$(BIN)/glassloop train

# The system's packages are fetched while pip works.
test:
	@$(MAKE) --no-print-directory --jobs 2 lint chromium
	$(BIN)/pytest $(PARALLEL)

quick: lint bubblewrap
	$(BIN)/pytest $(PARALLEL) -m "not slow"

# The tests that need these two skip without them, so a machine that cannot install one is no failure.
bubblewrap:
	@bash install_program.sh bwrap bubblewrap || echo "Could not install bubblewrap: see docs/sandbox.md." >&2

chromium: bubblewrap
	@bash install_program.sh chromium chromium || echo "Could not install Chromium: the report's page is not tested." >&2

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

# The check and the two runs are small, so they share the card. The comparison then has it alone.
gpu: $(INSTALLED)
	$(if $(DATA),,$(error Name a file of GSM8K's rows: make gpu DATA=train.jsonl))
	$(BIN)/python -m benchmarks.offline_runs "$(DATA)" --check
	$(BIN)/python -m benchmarks.speed grpo --steps 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py
