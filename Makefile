BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint quick bench docs bubblewrap

install: $(INSTALLED)

$(INSTALLED): install.sh pyproject.toml constraints.txt
	bash install.sh
	touch $@

demo: $(INSTALLED)
	$(BIN)/glassloop train

test: lint bubblewrap
	$(BIN)/pytest

quick: lint bubblewrap
	$(BIN)/pytest -m "not slow"

# The sandbox's tests skip without it, so a machine that cannot install it is no failure.
bubblewrap:
	@bash install_bubblewrap.sh || echo "Could not install bubblewrap: see docs/sandbox.md." >&2

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py
