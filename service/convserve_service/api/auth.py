"""The bearer key."""

import hmac

from pydantic import SecretStr

from convserve_service.errors import RequestError


def check_key(authorization: bytes, key: SecretStr) -> None:
    scheme, _, given = authorization.partition(b" ")
    if not (hmac.compare_digest(given.strip(), key.get_secret_value().encode()) and scheme.lower() == b"bearer"):
        raise RequestError("unauthorized", "this server needs its key: send 'Authorization: Bearer KEY'")
