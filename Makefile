PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup demo test lint

setup: $(READY)

$(READY): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python train.py --task causal+masked+translation --max-epoch 3 --savedir runs/demo --overwrite
	$(BIN)/python generate.py --checkpoint runs/demo --prompt "Yesterday the" --num-samples 3
	$(BIN)/python generate.py --checkpoint runs/demo --prompt "Die Kinder <mask> heute im Garten."
	$(BIN)/python generate.py --checkpoint runs/demo --prompt "The old woman did not buy the red car." --to de
	$(BIN)/python generate.py --checkpoint runs/demo --prompt "The old woman did not buy the red car." --to fr

test: $(READY)
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
