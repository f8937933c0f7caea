import importlib.metadata
import os

import pytest

# Before anything imports JAX, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = os.environ.get("USERTUNE_TEST_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The tests' models are tiny, so compiling takes longer than running.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        # Halves it again. XLA aborts on a flag that it no longer knows.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Otherwise Google's libraries ask the cloud metadata address.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "1"

from tests import tiny


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Many tests build the same programs. The cache starts empty in each session, and all workers share it."""
    import jax

    session = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    settings = {
        "jax_compilation_cache_dir": str(session / "compiled"),
        # A bounded cache rereads its whole folder at each write. This one has no lock: a torn entry is compiled again.
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def families(tmp_path_factory, base):
    """For each family, the overrides that train its tiny model on a task that suits it."""
    from trainer.models.families import ENCODERS, FAMILIES

    data = tiny.write_users(tmp_path_factory.mktemp("tasks") / "users", tiny.people(60), form=tiny.for_every_task)

    def overrides_for(family):
        task = f"task={{kind: classification, labels: {tiny.LABELS}}}" if family in ENCODERS else "task.kind=chat"
        return f"model.name={tiny.write_base(tmp_path_factory.mktemp(family), family)}", f"data={data}", task

    return {family: (f"model.name={base}",) if family == "gpt2" else overrides_for(family) for family in FAMILIES}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_users(tmp_path_factory.mktemp("data") / "users", tiny.people(60))


@pytest.fixture
def config(base, data):
    return tiny.settings(base, data)
