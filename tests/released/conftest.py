import json

import pytest

from tests.released import stored
from tests.released.compatibility import lost_fields


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A copy of the stored files, which is also the working folder."""
    monkeypatch.chdir(stored.copy_to(tmp_path / "files"))
    return tmp_path / "files"


@pytest.fixture
def repeat(files):
    """Runs a command that the released version ran on the same files, and returns its results now and then.

    It fails if the result has lost a field.
    """
    results = json.loads((stored.V1 / "results.json").read_text().replace(stored.PLACEHOLDER, str(files)))

    def repeat(command):
        now, then = stored.run(command), results[command]
        assert lost_fields(then, now) == []
        return now, then

    return repeat
