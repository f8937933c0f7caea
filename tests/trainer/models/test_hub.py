"""Which failures of the model hub skip a test. The hub's own library runs, over a transport that opens no socket."""

import httpx2
import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

from tests.hub import hub_folder
from trainer.errors import TrainingError
from trainer.models.locate import MODEL_FILES, locate

NAME = "nobody/no-model"


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Returns a function that sets the handler of every request to the hub. The download cache starts empty."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def set_handler(handler):
        hooks = {"request": [hf_request_event_hook]}
        set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(handler), event_hooks=hooks))

    yield set_handler
    set_client_factory(default_client_factory)


def outcome_of(name):
    """Returns what `hub_folder` raises. A skip is caught too, or a wrong one would skip these tests unnoticed."""
    with pytest.raises((TrainingError, pytest.skip.Exception)) as raised:
        hub_folder(name, MODEL_FILES)
    return raised.type


@pytest.mark.parametrize("error", [httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError])
def test_a_failed_connection_skips(mock_hub, error):
    def fail(request):
        raise error("no connection", request=request)

    mock_hub(fail)
    assert outcome_of(NAME) is pytest.skip.Exception


def test_offline_mode_skips(mock_hub, monkeypatch):
    mock_hub(lambda request: httpx2.Response(404))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert outcome_of(NAME) is pytest.skip.Exception


@pytest.mark.parametrize(
    ("status", "code"), [(404, "RepoNotFound"), (404, ""), (401, ""), (403, "GatedRepo"), (403, ""), (500, "")]
)
def test_a_missing_repository_or_another_refusal_fails(mock_hub, status, code):
    mock_hub(lambda request: httpx2.Response(status, headers={"X-Error-Code": code}))
    assert outcome_of(NAME) is TrainingError


@pytest.mark.parametrize("name", ["./no-such-folder", "not a name"])
def test_an_error_of_our_own_fails_even_when_offline(mock_hub, monkeypatch, name):
    mock_hub(lambda request: httpx2.Response(404))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert outcome_of(name) is TrainingError


def test_a_model_that_is_found_gives_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: str(tmp_path))
    assert str(hub_folder(NAME, MODEL_FILES)) == str(tmp_path)


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [(401, "GatedRepo", "accept its licence.*HF_TOKEN"), (404, "RepoNotFound", "Check the name.*HF_TOKEN")],
)
def test_a_refusal_names_the_remedy(mock_hub, status, code, remedy):
    mock_hub(lambda request: httpx2.Response(status, headers={"X-Error-Code": code}))
    with pytest.raises(TrainingError, match=remedy):
        locate(NAME, MODEL_FILES)


@pytest.mark.parametrize(
    "error", [httpx2.ProxyError("407"), httpx2.ReadTimeout("timed out"), RuntimeError("CAS service error")]
)
def test_a_failed_download_is_a_message(monkeypatch, error):
    def fail(name, **options):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(TrainingError, match=f"{error}.*proxy.*HF_HUB_DISABLE_XET"):
        locate(NAME, MODEL_FILES)
