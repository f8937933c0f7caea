# docs/results/speed.md and docs/results/findings.md.
.PHONY: bench figures

bench: install-dev ## Time usertune against its peers, in about 80 minutes: DATA=data/stackexchange
	@status=0; data=$(or $(DATA),data/stackexchange); \
	measure() { printf '\n## %s\n' "$$*"; $(BIN)/python "$$@" || status=1; }; \
	measure -m benchmarks.training.speed "$$data" $(ARGS); \
	measure -m benchmarks.training.cold_start "$$data"; \
	measure -m benchmarks.cold_generate; \
	measure -m benchmarks.sampling; \
	measure -m benchmarks.accountant; \
	measure -m benchmarks.training.growth "$$data"; \
	measure -m benchmarks.training.reading; \
	measure benchmarks/partitioning.py; \
	measure benchmarks/decontamination.py; \
	exit $$status

figures: install ## Draw the accountants, the noise of ELS and ULS, and the synthetic study
	$(BIN)/python -m benchmarks.figures $(ARGS)
