"""The version of usertune that is running."""

import importlib.metadata


def installed_version() -> str | None:
    """Returns usertune's version, or None if it runs from a checkout that was never installed."""
    try:
        return importlib.metadata.version("usertune")
    except importlib.metadata.PackageNotFoundError:
        return None
