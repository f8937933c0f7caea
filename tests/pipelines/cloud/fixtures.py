"""Fixtures for the stand-ins on loopback, which the folders cloud, fetching and runners share."""

import os

import pytest

from tests import loopback, object_store
from tests.dataflow_service import DataflowService
from tests.publisher import Publisher

# Google's auth library reads this once, when it is imported.
os.environ["NO_GCE_CHECK"] = "true"


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    """These tests may reach the servers that they start, and nothing else. They see no credentials."""
    monkeypatch.setattr("google.auth.compute_engine._metadata._NO_GCE_CHECK", True)  # if imported before
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "no-gcloud"))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("no_proxy", f"{loopback.HOST},localhost")
    with loopback.only_own_servers():
        yield


@pytest.fixture
def store(no_network):
    with object_store.running() as running:
        yield running


@pytest.fixture
def publisher(no_network, monkeypatch):
    monkeypatch.setattr("pipelines.fetching.remote.BACKOFF_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with Publisher() as running:
        yield running


@pytest.fixture
def service(store, monkeypatch):
    """A Dataflow whose jobs do nothing until a test sets `execute`, and which is polled without long waits."""
    monkeypatch.setattr("pipelines.runners.dataflow_job.FIRST_POLL_SECONDS", 0.01)
    monkeypatch.setattr("pipelines.runners.dataflow_job.LONGEST_POLL_SECONDS", 0.05)
    with DataflowService(store, lambda staged: None) as running:
        yield running
