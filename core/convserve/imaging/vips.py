"""The few calls to libvips that decode an image a strip at a time. Each of them releases the GIL.

They go straight to the module in the pyvips-binary wheel, since the usual wrapper, pyvips, is published without one.
"""

from typing import Any

import numpy as np
from _libvips import ffi, lib  # type: ignore[import-not-found]
from numpy.typing import NDArray

_UCHAR = 0  # of VipsBandFormat. The loaders that we call give this or 16 bits
_ALL_LOG_LEVELS = -4
_CACHED_ROWS = 1536  # more than libvips keeps of the rows that it has decoded


@ffi.def_extern()  # type: ignore[untyped-decorator]
def _log_handler_callback(*message: object) -> None:
    """Remarks on a file's metadata would go to stderr. Errors do not come this way."""


lib.vips_init(b"convserve")
lib.g_log_set_handler(b"VIPS", _ALL_LOG_LEVELS, lib._log_handler_callback, ffi.NULL)
lib.vips_cache_set_max(0)  # or it would hold on to the last hundred images
lib.vips_concurrency_set(1)  # each of our threads has an image of its own


class LazyImage:
    """An image whose rows are decoded as they are asked for, which must be from the top down."""

    def __init__(self, format: str, data: bytes, options: str = "") -> None:
        """Read the header with the loader for this one format: png or webp."""
        self._data = data  # libvips reads it in place
        source, result = _value(b"VipsSource"), _value(b"VipsImage")
        in_memory = _owned(lib.vips_source_new_from_memory(ffi.from_buffer(data), len(data)))
        lib.g_value_set_object(source, in_memory)
        call = _owned(lib.vips_operation_new(f"{format}load_source".encode()))
        lib.g_object_set_property(ffi.cast("GObject *", call), b"source", source)
        lib.vips_object_set_from_string(
            ffi.cast("VipsObject *", call), b"access=sequential,fail_on=error" + options.encode()
        )
        try:
            built = _owned(lib.vips_cache_operation_build(call))
            lib.g_object_get_property(ffi.cast("GObject *", built), b"out", result)
        finally:
            lib.vips_object_unref_outputs(ffi.cast("VipsObject *", call))
        self._image, self._reference = ffi.cast("VipsImage *", lib.g_value_get_object(result)), result
        self._region = _owned(lib.vips_region_new(self._image))  # one for all strips: each new one fragments the heap
        self.width, self.height, self.bands = (
            int(lib.g_value_get_int(self._field(name))) for name in (b"width", b"height", b"bands")
        )
        self._sample_bytes = 1 if lib.g_value_get_enum(self._field(b"format")) == _UCHAR else 2
        # Twice, for the gaps that they leave in the heap.
        self.cache_bytes = 2 * min(self.height, _CACHED_ROWS) * self.width * self.bands * self._sample_bytes

    def metadata(self, name: bytes) -> bytes | None:
        if not lib.vips_image_get_typeof(self._image, name):
            return None
        value, size = self._field(name), ffi.new("size_t *")
        return bytes(ffi.buffer(lib.vips_value_get_blob(value, size), size[0]))

    def rows(self, top: int, count: int) -> NDArray[np.uint8]:
        """[count, width, bands], with 16 bits scaled to 8."""
        size = ffi.new("size_t *")
        buffer = ffi.buffer(
            _owned(lib.vips_region_fetch(self._region, 0, top, self.width, count, size), lib.g_free), size[0]
        )
        samples = np.frombuffer(buffer, np.uint8) if self._sample_bytes == 1 else np.frombuffer(buffer, np.uint16) >> 8
        return samples.astype(np.uint8, copy=False).reshape(count, self.width, self.bands)

    def _field(self, name: bytes) -> Any:
        value = _value()
        lib.vips_image_get(self._image, name, value)
        return value


def _value(type_name: bytes | None = None) -> Any:
    value = ffi.gc(ffi.new("GValue *"), lib.g_value_unset)
    if type_name:
        lib.g_value_init(value, lib.g_type_from_name(type_name))
    return value


def _owned(pointer: Any, release: Any = lib.g_object_unref) -> Any:
    if not pointer:
        raise _last_error()
    return ffi.gc(pointer, release)


def _last_error() -> Exception:
    message = ffi.string(lib.vips_error_buffer()).decode(errors="replace").partition("\n")[0]
    lib.vips_error_clear()
    return (
        MemoryError() if "out of memory" in message else ValueError(message.partition(": ")[2] or "it cannot be read")
    )
