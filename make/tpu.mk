# The paper's 350M model on TPU slices: docs/how-to/tpu.md.
.PHONY: install-tpu-compiler compile paper-pretrain paper-els paper-uls tpu-launch

install-tpu-compiler: .venv/installed-tpu-compiler ## Also install the TPU compiler (0.7 GB; Linux on x86-64)

# Outside site-packages, where every start of JAX would find it and ask the cloud for a TPU.
.venv/installed-tpu-compiler: .venv/installed
ifeq ($(shell uname -sm),Linux x86_64)
	$(INSTALL) --no-deps --target .venv/tpu-compiler "$$($(BIN)/python -c 'from importlib.metadata import requires; \
		print(next(line.split(";")[0] for line in requires("jax") if line.startswith("libtpu")))')"
endif
	@touch $@

compile: install install-tpu-compiler ## Compile a step for a TPU slice, without one: CONFIG=... TOPOLOGY=v3:4x4
	$(USERTUNE) compile $(or $(CONFIG),configs/paper/stackoverflow-uls-1024.yaml) $(ARGS) --topology $(or $(TOPOLOGY),v3:4x4)

paper_runs = $(or $(RUNS),$(if $(BUCKET),$(bucket)/)runs/paper)
paper_data = $(or $(DATASET),stackoverflow)
paper_name = $(paper_data)-$(1)-$(or $(BUDGET),1024)
paper_fine_tune = $(call paper_train,$(call paper_name,$(1)),data=$(datasets)/$(paper_data) model.name=$(paper_runs)/pretrain)
paper_train = $(call $(if $(TPU),launch,train_here),configs/paper/$(1).yaml,$(2) $(ARGS),$(or $(RUN),$(paper_runs)/$(1)))
train_here = $(USERTUNE) train $(1) $(2) --out $(3)

paper-pretrain paper-els paper-uls: $(if $(BUCKET),install-gcp,install)

paper-pretrain: ## Pretrain the paper's model here, or on a slice with TPU=... ZONE=... BUCKET=...
	$(call paper_train,pretrain,data=$(datasets)/c4 model.tokenizer=$(datasets)/vocabulary)

paper-els: ## Fine-tune it with ELS, with the same options: DATASET=stackoverflow|ccnews BUDGET=1024|4096|16384
	$(call paper_fine_tune,els)

paper-uls: ## Fine-tune it with ULS, with the same options
	$(call paper_fine_tune,uls)

tpu-launch: install ## Train on a TPU VM slice: TPU=name ZONE=... CONFIG=... RUN=gs://... ARGS='data=gs://...'
	$(call launch,$(call for_slice,CONFIG),$(ARGS),$(call for_slice,RUN))

for_slice = $(or $($(1)),$(error Training on a slice needs $(1): see docs/how-to/tpu.md))
tpu_vm = gcloud compute tpus tpu-vm $(1) --worker=all $(call option,--zone,$(call for_slice,ZONE)) $(call option,--project,$(PROJECT))

# Copies this checkout's package and the config to every host, and starts the same command on each.
define launch
$(if $(filter gs://%,$(3)),,$(error The hosts of a slice share a run through a bucket: give BUCKET, or RUN=gs://...))
rm -rf build/usertune-launch
$(BIN)/uv build --quiet --wheel --out-dir build/usertune-launch
cp $(LOCK) make/tpu-host.sh build/usertune-launch
cp $(1) build/usertune-launch/config.yaml
$(call tpu_vm,scp) --recurse build/usertune-launch $(call quote,$(call for_slice,TPU):)
$(call tpu_vm,ssh) $(call quote,$(TPU)) --command=$(call quote,bash usertune-launch/tpu-host.sh $(2) --out $(3))
endef
