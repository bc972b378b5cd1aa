"""Turning an s3:// URL and its options into an obstore store."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from tensor_engine.errors import import_extra

#: This maps s3fs's names of options, which users of pandas, dask and xarray already have, to obstore's.
_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
}
_NOT_CONFIG = "client_options", "retry_config", "credential_provider"


def is_s3(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("s3://", "s3a://"))


def split(url: str) -> tuple[str, str]:
    """Split an S3 URL into its bucket and its key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket or "@" in bucket or ":" in bucket:  # The message does not repeat the URL, which may hold a secret.
        raise ValueError("An S3 URL must be s3://bucket/path. Give the endpoint and credentials in storage_options.")
    return bucket, key.strip("/")


def reason_of(error: Exception, secrets: Iterable[str]) -> str:
    """Return the message of an obstore error as one line, with each of the `secrets` masked."""
    reason = " ".join(str(error).partition("\n\nDebug source")[0].split())
    for secret in filter(None, secrets):
        reason = reason.replace(secret, "***")
    return reason


def open_bucket(bucket: str, options: Mapping[str, Any]) -> Any:
    stores = import_extra("obstore.store", "s3")
    given = {**options.get("client_kwargs", {}), **options}
    names = (name.lower().removeprefix("aws_") for name in given)
    config = {_ALIASES.get(name, name): value for name, value in zip(names, given.values(), strict=True)}
    config = {name: value for name, value in config.items() if value is not None}
    for name in ("client_kwargs", "single_writer"):
        config.pop(name, None)
    settings = {name: config.pop(name) for name in _NOT_CONFIG if name in config}
    endpoint = config.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
    plain = config.pop("allow_http", str(endpoint).startswith("http://"))
    # obstore's own limit of 30 s on a whole request is too short for a large part on a busy link.
    defaults = {"allow_http": plain, "timeout": timedelta(minutes=5)}
    settings["client_options"] = {**defaults, **settings.get("client_options", {})}
    try:
        return stores.S3Store(bucket, **{"conditional_put": "etag", **config}, **settings)
    except Exception as error:  # obstore has several exception classes for bad options.
        reason = reason_of(error, (value for value in config.values() if isinstance(value, str) and len(value) > 7))
        raise ValueError(f"storage_options {sorted(config)} do not describe an S3 store: {reason}") from None
