PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
WRITE := $(BIN)/python generate.py --checkpoint runs/demo

.PHONY: setup demo test test-slow test-hub lint

setup: $(READY)

$(READY): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python train.py --task translation --max-epoch 3 --savedir runs/demo --overwrite
	$(WRITE) --prompt "The old woman did not buy the red car." --to de
	$(WRITE) --prompt "The old woman did not buy the red car." --to fr
	$(WRITE) --prompt "Hat der Lehrer das Buch gelesen?" --to en

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not hub and not slow'

test-slow: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not hub and slow'

test-hub: $(READY)
	$(BIN)/python -m pytest -m hub

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
