# Whole experiments, from the data to the report: docs/results/study.md and docs/how-to/tpu.md. Each resumes.
.PHONY: sweep study paper

sweep: install ## Train a grid of settings, and report on it: DATA=data/chats RUN=runs/sweep ARGS='key=value ...'
	$(USERTUNE) sweep $(or $(CONFIG),configs/sweep.yaml) $(if $(DATA),data=$(DATA)) $(ARGS) --out $(or $(RUN),runs/sweep)
	$(USERTUNE) report $(or $(RUN),runs/sweep)

study_data = $(call quote,$(or $(DATA),data/study)/$(1))
study_run = $(call quote,$(or $(RUNS),runs/study)/$(1))
study_input = $(or $($(1)),$(error The study needs $(1): see docs/results/study.md))

study: install ## Compare ELS, ULS and no privacy on a small model: DUMPS=stackexchange/ C4=c4/
	$(USERTUNE) prepare stackexchange $(call study_input,DUMPS) --out $(call study_data,stackexchange)
	$(USERTUNE) prepare stackexchange $(DUMPS) --sentences --out $(call study_data,sentences)
	$(USERTUNE) decontaminate $(call study_input,C4) --against $(call study_data,stackexchange) \
		--exclude-domain stackexchange.com --exclude-domain stackoverflow.com --out $(call study_data,c4)
	$(USERTUNE) vocab $(call study_data,c4) --size=1024 --out $(call study_data,vocabulary)
	$(USERTUNE) train configs/study/pretrain.yaml data=$(call study_data,c4) \
		model.tokenizer=$(call study_data,vocabulary) --out $(call study_run,pretrain)
	$(USERTUNE) sweep configs/study/sweep.yaml data=$(call study_data,sentences) \
		model.name=$(call study_run,pretrain) $(ARGS) --out $(call study_run,sweep)
	$(USERTUNE) report $(call study_run,sweep)
	$(BIN)/python -m benchmarks.study_planners $(call study_run,sweep) --out $(call study_run,planners)

paper_configs = $(or $(CONFIGS),configs/paper)
paper_sweep = $(USERTUNE) sweep $(call quote,$(paper_configs)/$(1)-sweep.yaml) $(call quote,data=$(datasets)/$(1)) \
	$(call quote,model.name=$(paper_runs)/pretrain) $(ARGS) $(call option,--out,$(paper_runs)/$(1))

ifeq ($(filter-out 0,$(DRY_RUN)),)
paper: vocabulary ## The paper's whole experiment, with the datasets' options; DRY_RUN=1 shows its commands and its size
	$(USERTUNE) train $(call quote,$(paper_configs)/pretrain.yaml) $(call quote,data=$(datasets)/c4) \
		$(call quote,model.tokenizer=$(datasets)/vocabulary) $(call option,--out,$(paper_runs)/pretrain)
	$(call paper_sweep,stackoverflow)
	$(USERTUNE) report $(call quote,$(paper_runs)/stackoverflow)
	$(call paper_sweep,ccnews)
	$(USERTUNE) report $(call quote,$(paper_runs)/ccnews)
else
paper: install
	@$(MAKE) --no-print-directory --dry-run paper DRY_RUN=0
	@printf '\nStack Overflow: ' && $(call paper_sweep,stackoverflow) --dry-run
	@printf 'CC-News: ' && $(call paper_sweep,ccnews) --dry-run
endif
