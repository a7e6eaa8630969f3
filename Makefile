# Every target sets up what it needs. Extra settings go in ARGS, as in: make demo ARGS=run.seed=1
BIN := .venv/bin
ARGS ?=
# What scripts/tools.sh installs stands in for what the machine lacks.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: install tools demo test lint stubs docs test-slow test-containers test-engines test-gpu chaos bench bench-gpu base images up down logs follow export

install: .venv/.installed

.venv/.installed: pyproject.toml locks/dev.txt scripts/install.sh
	scripts/install.sh
	touch $@

tools:
	scripts/tools.sh

demo: install
	$(BIN)/surfrl train demo $(ARGS)

test: lint tools
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	scripts/protos.sh

stubs: install
	scripts/stubs.sh

docs: install
	$(BIN)/python -m scripts.reference > docs/configuration.md

test-slow: install tools
	$(BIN)/pytest -m slow $(ARGS)

test-containers: install
	$(BIN)/pytest -m "containers and not cuda_images" $(ARGS)

test-engines: install
	scripts/engines.sh
	$(BIN)/pytest -m engines $(ARGS)

test-gpu: install
	scripts/engines.sh cuda
	$(BIN)/pytest -m gpu $(ARGS)

chaos: install
	$(BIN)/python -m tests.faults.chaos $(ARGS)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

base:
	@scripts/base.sh

images:
	@scripts/images.sh $(SERVICE)

up down logs follow export:
	@scripts/compose.sh $@
