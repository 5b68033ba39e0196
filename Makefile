BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint quick docs

install: $(INSTALLED)

$(INSTALLED): install.sh pyproject.toml constraints.txt
	bash install.sh
	touch $@

demo: $(INSTALLED)
	$(BIN)/glassloop train

test: lint
	$(BIN)/pytest

quick: lint
	$(BIN)/pytest -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py
