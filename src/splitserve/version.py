"""The release that is running."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("splitserve")
    except metadata.PackageNotFoundError:  # run from a clone, by PYTHONPATH
        return "unknown"
