PYTHON ?= python3
BIN := .venv/bin
PACKAGES := agents evals memory sandbox tasks tools

# Compiling bytecode is most of an install's time, so what is seldom imported gets its own on first use.
SELDOM_IMPORTED := /(tests?|testing|mypyc?|pip|playwright|ray|scipy|transformers|openai|litellm/proxy)/
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test gpu-check lint links

install: .venv/installed

# uv is several times quicker than pip, which steps in where only it knows the package index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile torch==2.13.0 uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e '.[dev]' || $(BIN)/pip install -q --no-compile -e '.[dev]'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib
	touch $@

demo: install
	$(BIN)/hotloop optimize bias_gelu --effort quick

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

# STAGE=programs, tests, speed or exclusive runs only that one.
gpu-check: install
	$(BIN)/python -P -m hotloop.evals.gpu_check $(STAGE)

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
