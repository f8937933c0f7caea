# docs/results/speed.md and docs/results/findings.md.
.PHONY: bench figures

bench: install-dev ## Time usertune against its peers, in about an hour: DATA=data/stackexchange
	@status=0; data=$(or $(DATA),data/stackexchange); \
	for benchmark in "training.speed $$data $(ARGS)" "training.cold_start $$data" "training.growth $$data" training.reading \
		cold_generate sampling accountant partitioning decontamination; do \
		printf '\n## %s\n' "$$benchmark"; $(BIN)/python -m benchmarks.$$benchmark || status=1; \
	done; exit $$status

figures: install ## Draw the accountants, the noise of ELS and ULS, and the synthetic study
	$(BIN)/python -m benchmarks.figures $(ARGS)
