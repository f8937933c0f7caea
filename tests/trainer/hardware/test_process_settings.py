"""The compilation cache and the allocator, which hold for a whole process and depend on its devices."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from trainer.config import ExecutionConfig, HostsConfig
from trainer.hardware import allocator, hosts
from trainer.training.setup import configure_process


@pytest.fixture
def restore_jax_settings():
    names = ("compilation_cache_dir", "enable_compilation_cache", "enable_preemption_service", "platforms")
    jax.devices()  # Starts the backend while the platforms are the real ones.
    before = {f"jax_{name}": jax.config.values[f"jax_{name}"] for name in names}
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("joined_already", [False, True])
@pytest.mark.parametrize(("backend", "count", "caches"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_several_gpu_hosts_use_no_compilation_cache(
    tmp_path, monkeypatch, restore_jax_settings, backend, count, caches, joined_already
):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    jax.jit(lambda x: x + 1)(1.0)
    entries = set(tmp_path.iterdir())
    assert entries
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: joined_already)
        patch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
        patch.setattr(hosts, "gather", lambda _: None)
        patch.setattr(jax, "process_count", lambda: count)
        patch.setattr(jax, "default_backend", lambda: backend)
        hosts.join(HostsConfig(coordinator="127.0.0.1:1", count=2, index=0))
    configure_process(ExecutionConfig())
    jax.jit(lambda x: x * 3)(1.0)
    assert (set(tmp_path.iterdir()) != entries) == caches


@pytest.mark.parametrize(
    ("platforms", "plugin", "keeps_memory"),
    [
        (None, None, True),
        (None, "jax_plugins", False),
        (None, "libtpu", False),
        ("cpu", "jax_plugins", True),
        ("cuda,cpu", None, False),
    ],
)
def test_the_allocator_is_set_only_where_jax_computes_on_the_cpu(
    monkeypatch, restore_jax_settings, platforms, plugin, keeps_memory
):
    calls = []
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: calls.append(None))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == plugin or None)
    jax.config.update("jax_platforms", platforms)
    configure_process(ExecutionConfig())
    assert bool(calls) == keeps_memory


def test_setting_up_the_process_leaves_the_backend_unstarted_for_the_hosts_to_join():
    program = (
        "from jax._src import xla_bridge; from trainer.config import ExecutionConfig; "
        "from trainer.training.setup import configure_process; configure_process(ExecutionConfig()); "
        "assert not xla_bridge.backends_are_initialized()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    "command", ["fit rows.csv --epsilon 8 --minutes 1", "synthesize run --count 1", "demo", "train els.yaml"]
)
def test_a_command_sets_the_allocator_before_pyarrow_starts_its_thread(tmp_path, command):
    (tmp_path / "els.yaml").write_text((Path(__file__).parents[3] / "configs/els.yaml").read_text())
    program = (
        "import os, sys; from trainer.hardware import allocator; from usertune.cli import main; "
        "allocator.keep_freed_memory = lambda: os._exit(70 + ('pyarrow' in sys.modules)); main()"
    )
    done = subprocess.run([sys.executable, "-c", program, *command.split(), "--out", "out"], cwd=tmp_path)
    assert done.returncode == 70
