"""The service's own errors, and the HTTP status of every error."""

from convserve.errors import ConvserveError


class RequestError(ConvserveError):
    """The request cannot be served as it is. `code` is a key of STATUSES."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class OverloadedError(ConvserveError):
    code = "overloaded"


class OutOfMemoryError(OverloadedError):
    def __init__(self, message: str = "the server is out of memory; try again shortly") -> None:
        super().__init__(message)


class InternalError(ConvserveError):
    code = "internal_error"

    def __init__(self, message: str = "the server failed; its log has the cause") -> None:
        super().__init__(message)


CLIENT_GONE = 499  # nginx's convention; it only ever shows in metrics and logs

STATUSES = {
    "bad_request": 400,
    "empty_image": 400,
    "damaged_image": 400,
    "unauthorized": 401,
    "not_found": 404,
    "model_not_found": 404,
    "layer_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "model_file_changed": 409,
    "view_unavailable": 409,
    "body_too_large": 413,
    "image_too_large": 413,
    "too_many_images": 413,
    "answer_too_large": 413,
    "unsupported_image": 415,
    "headers_too_large": 431,
    "client_gone": CLIENT_GONE,
    "model_error": 500,
    "internal_error": 500,
    "overloaded": 503,
    "not_ready": 503,
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def status_of(error: ConvserveError) -> int:
    return STATUSES.get(error.code, 500)


def describe(error: ConvserveError) -> dict[str, str]:
    return {"error": str(error), "code": error.code}
