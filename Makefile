# Every target sets up .venv first. Pass flags as in: make exp1 FLAGS="--seed=3 --epochs=10"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)

.PHONY: install exp1 exp2 exp3 control tensorboard lint test test-long test-install validate bench figures

install: $(READY)

$(READY): setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	touch $@

exp1 exp2: exp%: $(READY)
	@$(BIN)/python -m experiments.article --experiment=$* $(FLAGS)

exp3: $(READY)
	@$(BIN)/python -m experiments.twin $(FLAGS)

control bench figures: $(READY)
	@$(BIN)/python -m experiments.$@ $(FLAGS)

# With no flags it runs the long tests too.
validate: $(READY)
	@$(BIN)/python -m experiments.validate $(FLAGS)
	$(if $(FLAGS),,$(MAKE) test-long)

tensorboard: $(READY)
	$(BIN)/tensorboard --logdir=runs --host=localhost $(FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 $(FLAGS)

test-long: $(READY)
	$(BIN)/pytest -n 2 -m long $(FLAGS)

test-install: $(READY)
	$(BIN)/pytest -m install $(FLAGS)
