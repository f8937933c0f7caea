from pathlib import Path

import numpy as np
import pytest

from trainer.config import TrainingConfig
from trainer.config_file import keys_of, load_config
from trainer.errors import TrainingError
from trainer.step.optimizers import schedule

ROOT = Path(__file__).parents[2]
ULS = ROOT / "configs" / "uls.yaml"
# Not configs of one run: the tests of `scaling` and `sweep` load them.
GRIDS = {ROOT / "configs" / "scaling.yaml", *ROOT.glob("configs/**/*sweep.yaml")}


@pytest.mark.parametrize("path", sorted(set(ROOT.glob("configs/**/*.yaml")) - GRIDS), ids=lambda path: path.stem)
def test_shipped_configs_load(path):
    assert load_config(path).training.steps > 0


@pytest.mark.parametrize(("name", "command"), [("sweep", "sweep"), ("scaling", "scaling run")])
def test_a_grid_is_sent_to_its_own_command(name, command):
    with pytest.raises(TrainingError, match=f"Give this config to `usertune {command}`"):
        load_config(ROOT / "configs" / f"{name}.yaml")


def test_the_reference_names_every_key():
    reference = (ROOT / "docs" / "reference" / "config.md").read_text()
    keys = list(keys_of())
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in reference] == []


def test_overrides_are_typed_and_paths_are_verbatim():
    config = load_config(ULS, ["privacy.delta=1e-6", "data=2024", "model.name=a #1: b", "execution.mesh.fsdp=2"])
    assert (config.privacy.delta, config.data, config.model.name) == (1e-6, "2024", "a #1: b")
    assert config.execution.mesh.fsdp == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(ULS.read_text() + "execution:\n", encoding, newline="\r\n")
    assert load_config(tmp_path / "c.yaml") == load_config(ULS)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("privacy.epsilom=1", "nearest valid one is `privacy.epsilon`"),
        ("steps=3", "nearest valid one is `training.steps`"),
        ("training={stepz: 3}", "nearest valid one is `training.steps`"),
        ("privacy.epsilon", "key=value"),
        ("privacy.epsilon=.nan", "`privacy.epsilon` is nan"),
        ("privacy.epsilon=true", "`privacy.epsilon` is True"),
        ("privacy.epsilon=null", "exactly one of"),
        ("privacy.noise_multiplier=1", "exactly one of"),
        ("privacy.method=els", "els needs `batch_size`"),
        ("privacy.clip_norm=1e-30", "`privacy.clip_norm`"),
        ("privacy.group_size=0", "`privacy.group_size` is 0"),
        ("privacy={epsilon: 1}", "`privacy.method` is missing"),
        ("training.warmup_steps=40", "must be below"),
        ("task.kind=classification", "`labels` go together"),
        ("task={kind: classification, labels: [a, A]}", "names one twice"),
        ("task.template=x", "needs `kind: chat`"),
        ("privacy.noise_schedule=[1, 0]", "`privacy.noise_schedule` is 0"),
        ("privacy={method: els, epsilon: 1, batch_size: 2, selection: random_chunk}", "needs uls"),
        ("model.tokenizer=words", "from scratch"),
        ("execution.hosts={coordinator: 'a:1', count: 2, index: 2}", "`execution.hosts`: `index` .2. must be below"),
        ("execution.hosts={coordinator: 'a:1', count: 2}", "`execution.hosts.index` is missing"),
        ("execution.hosts={coordinater: 'a:1'}", "nearest valid one is `execution.hosts.coordinator`"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(TrainingError, match=message):
        load_config(ULS, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: a\nmodel: [\n", "line 3: not valid YAML"),
        ("privacy:\n  epsilon: 1\n  epsilon: 100\n", "line 3.*duplicate key"),
        ("", "a config maps"),
        ("#" * 70_000, "at most"),
    ],
    ids=["syntax", "repeated key", "empty", "huge"],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(TrainingError, match=f"c.yaml.*{message}"):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("decay", "after_warmup"),
    [("none", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
@pytest.mark.parametrize("warmup", [[], [0.25, 0.5, 0.75]])
def test_the_rate_warms_up_and_decays_and_is_never_zero(decay, after_warmup, warmup):
    config = TrainingConfig(steps=len(warmup) + 4, warmup_steps=len(warmup), decay=decay, learning_rate=1)
    rates = [schedule(config)(step) for step in range(config.steps)]
    np.testing.assert_allclose(rates, warmup + after_warmup, atol=1e-5)
