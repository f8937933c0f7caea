# `make help` lists the targets. Each one sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements/lock.txt
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
USERTUNE := $(BIN)/usertune
SOURCE_CODE := accounting pipelines trainer usertune

.DEFAULT_GOAL := help
.PHONY: help install install-dev lock demo fit prepare plan pretrain train-uls train-els test test-slow test-gpu lint

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-22s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: .venv/installed ## Install usertune in .venv
install-dev: .venv/installed-dev ## Also install what the tests need

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)] and \
		"usertune needs Python 3.11 or 3.12. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/installed: setup.py $(LOCK) | $(BIN)/uv
	$(INSTALL) --constraints $(LOCK) --editable .
	@touch $@

# pip, unlike uv, follows the pip configuration that points to a CPU build of PyTorch.
.venv/installed-dev: .venv/installed requirements/no-deps.txt requirements/bench.txt requirements/torch.txt
	$(BIN)/pip install --quiet --constraint $(LOCK) --requirement requirements/torch.txt
	$(INSTALL) --no-deps --requirements $(LOCK) --requirements requirements/no-deps.txt --requirements requirements/bench.txt
	@touch $@

lock: | $(BIN)/uv ## Resolve the dependencies again
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra gcp --extra seqio --excludes requirements/torch.txt \
		setup.py requirements/dev.in --output-file $(LOCK)

demo: install ## Train on a synthetic support inbox, with no download
	$(USERTUNE) demo --out $(or $(OUT),runs/demo)

fit: install ## From a table to a model and a verdict: INPUT=chats.csv OUT=runs/chats EPSILON=8 (or RISK=0.05) MINUTES=20 ARGS='--user-field ...'
	$(USERTUNE) fit $(INPUT) $(if $(RISK),--risk $(RISK) $(if $(EPSILON),--epsilon $(EPSILON)),--epsilon $(or $(EPSILON),8)) $(if $(GRADIENTS),--gradients $(GRADIENTS),--minutes $(or $(MINUTES),20)) --out $(or $(OUT),runs/fit) $(ARGS)

prepare: install $(if $(BUCKET),install-gcp) ## Partition text by user: SOURCE=table INPUT=chats.csv DATA=data/chats ARGS='--user-field ...'
	$(USERTUNE) prepare $(or $(SOURCE),table) $(INPUT) --out $(or $(DATA),data/private) $(ARGS) $(if $(RUNNER)$(BEAM),$(beam))

plan: install ## Choose the method and its sizes: DATA=data/chats ARGS='--epsilon 8 --steps 40 --budget 64'
	$(USERTUNE) plan $(or $(DATA),data/private) $(ARGS)

pretrain: install ## Pretrain on a public corpus: DATA=data/public RUN=runs/base ARGS='key=value ...'
	$(call train,pretrain)

train-uls: install ## Fine-tune with user-level sampling: DATA=data/chats RUN=runs/uls ARGS='key=value ...'
	$(call train,uls)

train-els: install ## Fine-tune with example-level sampling: DATA=data/chats RUN=runs/els ARGS='key=value ...'
	$(call train,els)

train = $(USERTUNE) train $(or $(CONFIG),configs/$(1).yaml) $(if $(DATA),data=$(DATA)) $(ARGS) --out $(or $(RUN),runs/$(1))

test: install-dev ## Run the tests
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

test-slow: install-dev ## Run the longer checks
	$(BIN)/pytest -m slow

test-gpu: install-dev ## Run the step's checks on an NVIDIA GPU
	$(INSTALL) --constraints $(LOCK) --editable '.[cuda]'
	USERTUNE_TEST_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest --numprocesses auto -m gpu tests/trainer

lint: install-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCE_CODE)
	$(BIN)/lint-imports

-include make/*.mk
