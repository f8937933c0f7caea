# The paper's datasets: docs/how-to/paper-datasets.md. `usertune preset` skips what is done, in a folder or a bucket.
.PHONY: c4 stackoverflow ccnews vocabulary install-gcp install-tasks
# Each local job takes every core, and Beam builds the workers' package inside this checkout.
.NOTPARALLEL:

quote = '$(subst ','\'',$(1))'
option = $(if $(2),$(1)=$(call quote,$(2)))
required = $(or $($(1)),$(error RUNNER=dataflow needs $(1): give PROJECT, REGION and BUCKET))

bucket = gs://$(patsubst %/,%,$(patsubst gs://%,%,$(call required,BUCKET)))
datasets = $(or $(DATA),$(if $(BUCKET),$(bucket)/data,data))

beam_direct = --runner=DirectRunner --direct_num_workers=0 --direct_running_mode=multi_processing
beam_dataflow = --runner=DataflowRunner $(call option,--project,$(call required,PROJECT)) \
	$(call option,--region,$(call required,REGION)) $(call option,--temp_location,$(bucket)/usertune-temp)
beam_DirectRunner = $(beam_direct)
beam_DataflowRunner = $(beam_dataflow)
beam_options = $(or $(beam_$(or $(RUNNER),direct)),$(error There is no RUNNER=$(RUNNER): choose direct or dataflow))
beam = -- $(beam_options) $(BEAM)

# OVERWRITE=1 rebuilds the targets that were named, and not those that they depend on.
overwrite = $(and $(filter $@,$(MAKECMDGOALS)),$(filter-out 0,$(OVERWRITE)),--overwrite)
preset = $(USERTUNE) preset $@ $(call option,--data,$(datasets)) $(call option,--mirror,$(MIRROR)) $(overwrite) $(1) $(beam)

install-gcp: .venv/installed-gcp ## Also install what Dataflow and gs:// paths need

.venv/installed-gcp: .venv/installed
	$(INSTALL) --constraints $(LOCK) --editable '.[gcp]'
	@touch $@

install-tasks: .venv/installed-tasks ## Also install seqio and t5, which score the benchmark tasks

.venv/installed-tasks: .venv/installed requirements/no-deps.txt
	$(INSTALL) --constraints $(LOCK) --editable '.[seqio]'
	$(INSTALL) --no-deps --requirements requirements/no-deps.txt
	@touch $@

stackoverflow ccnews c4: $(if $(filter gs://%,$(datasets)),install-gcp,install)

stackoverflow: ## Build the paper's Stack Overflow; in the cloud with RUNNER=dataflow PROJECT=... REGION=... BUCKET=...
	$(call preset)

ccnews: ## Build the paper's CC-News, with the same options
	$(call preset)

c4: stackoverflow ccnews ## Build C4 without those two, with the same options; FILES=2 takes 2 of its 1,024 files
	$(call preset,$(call option,--files,$(FILES)))

vocabulary: c4 ## Fit the paper's 32,000 word pieces on that C4, with the same options
	$(USERTUNE) vocab $(call quote,$(datasets)/c4) --size=32000 $(call option,--out,$(datasets)/vocabulary)
