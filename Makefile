PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint

# Each stamp stands for one set of extras, installed since pyproject.toml last changed.
.venv/.core: EXTRAS :=
.venv/.test: EXTRAS := [test]
.venv/.all: EXTRAS := [test,bench]
.venv/.core .venv/.test .venv/.all: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	touch $@

install: .venv/.all

demo: .venv/.core
	$(BIN)/tracekit demo

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -m slow

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records the demo's trace anew, which is needed whenever the built-in workload's arithmetic or data changes.
.PHONY: demo-trace
demo-trace: .venv/.core
	mkdir -p build
	$(BIN)/tracekit synth -o build/demo-fleet.h5 --force --clients 10 --samples 10000 --alpha 0.2
	$(BIN)/tracekit deploy build/demo-fleet.h5 -o tracekit/cli/demo.h5 --force --runtime grpc --model mlp --rounds 30
