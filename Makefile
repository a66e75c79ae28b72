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
	$(BIN)/pytest -n 2 --dist loadfile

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

# The thesis's experiment: real deployments, then a study of them. An interrupted run resumes. See docs/thesis.md.
.PHONY: thesis
MODEL ?= mlp
DATA ?= fashion-mnist
SAMPLES ?= 50000
ROUNDS ?= 100
FLEETS ?= 1 2 3 4 5
THESIS := build/thesis-$(MODEL)-$(notdir $(DATA))-$(SAMPLES)x$(ROUNDS)
DEPLOYMENTS := $(FLEETS:%=$(THESIS)/deployment-%.h5)

thesis: $(DEPLOYMENTS)
	$(BIN)/tracekit study $^ -o $(THESIS)/study --data $(DATA) --batch-size 32 --epochs 4 --seeds 1 $(STUDY_FLAGS)

$(THESIS)/deployment-%.h5: | .venv/.core
	$(BIN)/tracekit synth -o $(THESIS)/fleet-$*.h5 --force --clients 20 --alpha 0.5 --samples $(SAMPLES) --seed $*
	$(BIN)/tracekit deploy $(THESIS)/fleet-$*.h5 -o $@.part --force --runtime grpc --fraction 0.5 --seed 10$* \
		--model $(MODEL) --data $(DATA) --rounds $(ROUNDS)
	mv $@.part $@

.PHONY: docs
docs: .venv/.test
	$(BIN)/python -m tests.cli.reference

# The Flower tests on the oldest release that is supported. Every other package is borrowed from .venv.
.PHONY: test-oldest
SITE := import sysconfig; print(sysconfig.get_path('purelib'))
test-oldest: .venv/.test
	$(BIN)/python -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet flwr==1.22.0
	echo "import site; site.addsitedir('$$($(BIN)/python -c "$(SITE)")')" \
		> "$$(.venv-oldest/bin/python -c "$(SITE)")/zz-borrowed.pth"
	.venv-oldest/bin/python -m pytest -n 2 --dist loadfile tests/flower tests/examples

.PHONY: bench
BENCHMARKS ?= race engine own_app fleet recorder planning commands
bench: .venv/.all
	for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m tests.benchmarks.$$name || exit; done
