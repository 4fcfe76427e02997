"""The errors that a user can mend. A message gives the value, the limit and the remedy; `code` is for programs."""


class ConvserveError(Exception):
    """Base of every error that convserve raises on purpose."""

    code = "error"


class ImageError(ConvserveError):
    """These bytes cannot be classified. The fault is the image's alone."""

    code = "damaged_image"


class EmptyImageError(ImageError):
    code = "empty_image"


class UnsupportedImageError(ImageError):
    code = "unsupported_image"


class ImageTooLargeError(ImageError):
    code = "image_too_large"


class ModelError(ConvserveError):
    """A model cannot be read, exported or run."""

    code = "model_error"


class NotAModelFileError(ModelError):
    """The file is ONNX, but has to go through `convserve export`."""


class UnavailableViewError(ModelError):
    """The model is sound, but has nothing to show of this kind."""

    code = "view_unavailable"


class UnknownLayerError(ConvserveError):
    code = "layer_not_found"


class DeviceError(ConvserveError):
    """The device or engine that was asked for cannot be had."""

    code = "device_error"


class DataError(ConvserveError):
    """A data set or a run folder cannot be used as it is."""

    code = "data_error"


def one_line(error: Exception) -> str:
    """A library's error without line breaks, and without onnxruntime's code prefix."""
    return " ".join(str(error).split()).split(" : ", 3)[-1]
