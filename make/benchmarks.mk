# docs/results/speed.md and docs/results/findings.md.
.PHONY: bench figures

# Without their dependencies, so that the peers run on the locked JAX and PyTorch.
.venv/installed-bench: .venv/installed-dev requirements/bench.txt
	$(INSTALL) --no-deps --requirements requirements/bench.txt
	@touch $@

bench: .venv/installed-bench ## Time the trainer against Opacus and JAX Privacy: DATA=data/stackexchange
	@status=0; \
	$(BIN)/python -m benchmarks.training.speed $(or $(DATA),data/stackexchange) $(ARGS) || status=1; \
	$(BIN)/python -m benchmarks.training.growth $(or $(DATA),data/stackexchange) || status=1; \
	$(BIN)/python -m benchmarks.training.reading || status=1; \
	exit $$status

figures: install ## Draw the accountants, the noise of ELS and ULS, and the synthetic study
	$(BIN)/python -m benchmarks.figures $(ARGS)
