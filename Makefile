PYTHON ?= python3
BIN := .venv/bin
PACKAGES := agents evals memory sandbox tasks tools

.PHONY: install demo test lint links

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

demo: install
	$(BIN)/hotloop optimize bias_gelu --effort quick

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/src $(BIN)/mypy -p hotloop
	PYTHONPATH=build/src $(BIN)/lint-imports --no-cache

# The top-level folders install under one name. Static tools need to see them laid out that way.
links:
	rm -rf build/src && mkdir -p build/src
	cp -Rs $(CURDIR)/app build/src/hotloop
	cp -Rs $(addprefix $(CURDIR)/,$(PACKAGES)) build/src/hotloop/
