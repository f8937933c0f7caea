import pytest

import usertune
from pipelines.dataset.writer import write_dataset
from tests import tiny


@pytest.fixture(scope="session")
def sweep_settings(tmp_path_factory, base):
    data = tmp_path_factory.mktemp("swept") / "users"
    splits = {"train": tiny.people(60), "validation": tiny.people(12, 1, "v"), "test": tiny.people(12, 2, "t")}
    write_dataset(data, splits, "<script>alert(1)</script> & co")
    grid = {"methods": ["els", "uls"], "epsilons": [8], "budgets": [12], "group_sizes": [2], "learning_rates": [0.01]}
    return tiny.settings(base, data) | {"privacy": {}, "sweep": grid}


@pytest.fixture(scope="session")
def swept(tmp_path_factory, sweep_settings):
    """Its second learning rate makes a bad model, far short of diverging. ULS cannot have its second budget."""
    grid = ("sweep.learning_rates=[0.01, 1]", "sweep.budgets=[12, 124]", "sweep.group_sizes={els: [9], uls: [2]}")
    overrides = *grid, "sweep.repeats=2", "sweep.repeat=chosen"
    folder = tmp_path_factory.mktemp("sweep")
    return folder, overrides, usertune.sweep(sweep_settings, *overrides, out=folder)
