"""The memory that a model takes. Multiples are of its file's size, as measured on ResNet, EfficientNet and ViT."""

import mmap
from pathlib import Path

from convserve.cgroups import read_text

CODE_MB = 60  # of the libraries, which all processes share
SESSION_COPIES = 1.3
_STREAM_COPIES = 1.5
_LOADING_COPIES = 3.2
_VIEW_COPIES, _VIEW_MB = 5.5, 60
_OPENVINO_COPIES, _OPENVINO_MB = 4.8, 130  # to load it on both engines, and compare them


def resident_mb() -> float:
    """What this process holds that is not backed by a file. Only Linux tells."""
    pages = read_text(Path("/proc/self/statm")).split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE / 1e6 if pages else 0


def serving_mb(file_size: int, engine: str, cores: int) -> float:
    """What a process with this many cores adds to a loaded file: OpenVINO's copies for each core, or a second session
    for lone runs.
    """
    return (_STREAM_COPIES * cores if engine == "openvino" else SESSION_COPIES * (cores > 1)) * file_size / 1e6


def viewing_mb(file_size: int) -> float:
    """The most that a process grows by while it opens a file to look inside it."""
    return _VIEW_MB + _VIEW_COPIES * file_size / 1e6


def loading_mb(file_size: int, with_openvino: bool) -> float:
    """The most that a process grows by while it loads a file."""
    return _OPENVINO_MB + _OPENVINO_COPIES * file_size / 1e6 if with_openvino else _LOADING_COPIES * file_size / 1e6
