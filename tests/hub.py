"""Gets published models for the tests that need them, and skips those tests only when the hub is out of reach."""

import httpx2
import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from trainer.models.locate import locate

# The hub gave no answer. An HTTP status is an answer, so a 401, 403, 404 or 500 is not among these.
_CONNECTION_ERRORS = (
    httpx2.NetworkError,
    httpx2.TimeoutException,
    httpx2.RemoteProtocolError,
    httpx2.ProxyError,
    OfflineModeIsEnabled,
)


def hub_folder(name, patterns):
    """Returns the folder with a model's files that match `patterns`. Any error but a failed connection is raised."""
    try:
        return locate(name, patterns).folder
    except Exception as error:
        if _is_caused_by_connection(error):
            pytest.skip("the model hub cannot be reached")
        raise


def _is_caused_by_connection(error):
    # The outer errors do not tell: the hub's library wraps a 403 and a refused connection in the same class.
    while error is not None:
        if isinstance(error, _CONNECTION_ERRORS):
            return True
        error = error.__cause__
    return False
