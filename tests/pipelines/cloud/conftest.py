import pytest

from tests.dataflow_service import Workers
from tests.pipelines.cloud.fixtures import no_network, publisher, service, store

__all__ = ["no_network", "publisher", "service", "store"]


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    return Workers(tmp_path_factory.mktemp("workers"))
