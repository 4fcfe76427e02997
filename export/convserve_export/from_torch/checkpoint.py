"""Reading what `torch.save` wrote, without importing or calling anything that the file names.

PyTorch's own safe loader stops at pickle protocol 4, and at any object outside its list, though weights need none of
them. Here each name in the pickle becomes an inert `Pickled`. Afterwards tensors, numbers and dictionaries are built
from those that describe one.
"""

import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, Self

import numpy as np
import torch

from convserve.errors import ModelError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in a file from before PyTorch 1.6


class Pickled:
    """What a pickle asked to be made: `name(*arguments)`, given `state` and `items`. Each name is a subclass."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __call__(self, *arguments: Any) -> "Pickled":
        return Pickled(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        """Lists and sets of a library's own class hold nothing that is needed."""

    append = add = extend

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def is_module(self) -> bool:
        """Whether it is a whole torch.nn.Module."""
        return isinstance(self.state, dict) and "_modules" in self.state


@dataclass
class _Storage:
    dtype: torch.dtype
    content: bytearray = field(default_factory=bytearray)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2's strings, which may hold NumPy's bytes
        self.storages = storages

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> object:
        kind, holder, key, *_ = reference
        if kind != "storage":  # the class of a whole module, with its source code
            return holder
        name = holder.name.rpartition(".")[2]
        dtype = torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype  # type: ignore[no-untyped-call]
        return self.storages.setdefault(key, _Storage(dtype))


def read_checkpoint(file: IO[bytes]) -> object:
    """Dictionaries, lists, numbers and tensors, with a `Pickled` in the place of any other object."""
    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    return _Builder().build(_read_zip(file) if is_zip else _read_pickles(file))


def _read_zip(file: IO[bytes]) -> object:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        for entry in entries.values():
            if not entry.CRC:  # torch.serialization.set_crc32_options(False)
                del entry.CRC
        if "constants.pkl" in entries:
            raise ModelError("is TorchScript; convert it with torch.onnx.export, and export the ONNX file")
        if "data.pkl" not in entries:
            raise ModelError("is a zip archive that torch.save did not write; unpack it, and give the weights inside")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ModelError("was saved on a big-endian machine; save it there as safetensors")
        contents = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), storages).load()
        for key, storage in storages.items():
            storage.content += archive.read(entries[f"data/{key}"])
    return contents


def _read_pickles(file: IO[bytes]) -> object:
    storages: dict[str, _Storage] = {}
    if (first := _Unpickler(file, storages).load()) != _LEGACY_MAGIC:
        return first  # from pickle.dump
    _version, _machine, contents, keys = (_Unpickler(file, storages).load() for _ in range(4))
    for key in keys:
        storages[key].content += file.read(int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize)
    return contents


class _Builder:
    def __init__(self) -> None:
        self.built: dict[int, tuple[object, object]] = {}  # the original is kept, so that its id stays its own

    def build(self, value: Any) -> Any:
        if not isinstance(value, dict | list | tuple | Pickled):
            return value
        if id(value) not in self.built:
            self.built[id(value)] = value, None  # what a circle leads back to
            self.built[id(value)] = value, self._build(value)
        return self.built[id(value)][1]

    def _build(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...] | Pickled) -> object:
        if isinstance(value, dict):
            return {key: self.build(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.build, value))
        name, arguments = value.name.replace("numpy._core.", "numpy.core."), value.arguments
        if name in ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"):  # a subclass of Tensor
            name, arguments = arguments[0].name, arguments[2]
        if name in _BUILDERS:
            return _BUILDERS[name](*self.build(arguments))
        if name == "numpy.core.multiarray._reconstruct":
            _, shape, dtype, is_fortran, content = self.build(value.state)
            return _numbers(content, dtype, shape, "F" if is_fortran else "C")
        if name in ("argparse.Namespace", "types.SimpleNamespace"):
            return self.build(value.state or {})
        if name == "collections.OrderedDict" and arguments:  # Python 2
            return dict(self.build(arguments[0]))
        return self.build(value.items) if value.items or name == "collections.OrderedDict" else value


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype or storage.dtype
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(storage.content, dtype=dtype).as_strided(shape, strides, offset)  # it checks the bounds


def _numbers(content: Any, dtype: Pickled, shape: tuple[int, ...] = (), order: Any = "C") -> object:
    """A NumPy number or array, as Python's."""
    code = dtype.arguments[0]
    if code not in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8") or order not in ("C", "F"):
        return Pickled()
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, dtype.state[1] + code).reshape(shape, order=order).tolist()


_BUILDERS: dict[str, Callable[..., object]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, before protocol 3
    "__builtin__.bytes": lambda *_: b"",
    "numpy.core.multiarray.scalar": lambda dtype, content: _numbers(content, dtype),
    "numpy.core.numeric._frombuffer": lambda *arguments: _numbers(*arguments[:4]),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _tensor(*arguments[:4]),
    "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, _grad, _hooks, dtype, *_: _tensor(
        storage, offset, shape, strides, vars(torch)[dtype.name.removeprefix("torch.")]
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch.storage._load_from_bytes": lambda content: _read_pickles(io.BytesIO(content)),
}
