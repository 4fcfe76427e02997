"""What the decoders do not tell us about a PNG's chunks, and about the boxes of a HEIF or AVIF file."""

import io
import struct
from collections.abc import Iterator

from convserve.imaging.cicp import Cicp

# Far more than any camera writes. They bound the Python loops, which hold the GIL.
_MAX_ITEMS, _MAX_EXTENTS, _MAX_UNITS = 10_000, 32, 1024


def png_chunks(data: bytes) -> dict[bytes, bytes]:
    """The first cICP and eXIf chunk. The latter may follow the pixels."""
    found: dict[bytes, bytes] = {}
    at = 8
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if name in (b"cICP", b"eXIf"):
            found.setdefault(name, data[at + 8 : at + 8 + length])
        elif name == b"IEND" or not name.isalpha():
            break
        at += length + 12
    return found


def nclx(data: bytes) -> Cicp | None:
    """The code points of the primary image, or else of its tiles. A gain map or a thumbnail may have others."""
    meta = _meta(data)
    if b"iprp" not in meta:  # a sequence need not hold a still image
        return None
    groups = dict(_boxes(meta[b"iprp"]))
    properties = dict(enumerate(_boxes(groups[b"ipco"]), start=1))
    fields, colours = _Fields(groups[b"ipma"]), {}
    index_bytes = 2 if fields.flags & 1 else 1
    for _ in fields.count(4, _MAX_ITEMS):
        item = fields.take(4 if fields.version else 2)
        for _ in range(fields.take(1)):
            index = fields.take(index_bytes) % (1 << 8 * index_bytes - 1)  # the top bit says "essential"
            if index and properties[index][0] == b"colr" and bytes(properties[index][1][:4]) == b"nclx":
                colours[item] = Cicp(*struct.unpack_from(">HH", properties[index][1], 4))
    primary = int.from_bytes(meta[b"pitm"][4:])
    return next((colours[item] for item in (primary, *_tiles(meta).get(primary, ())) if item in colours), None)


def check_tiles(data: bytes) -> None:
    """Raise ValueError unless every tile of a HEIF file is there, and is a whole series of HEVC units.

    libheif paints a tile green if it cannot decode it, and pillow-heif has no way to ask whether it did.
    """
    meta = _meta(data)
    kinds, contents = {}, dict(_contents(meta, data))
    for _, entry in _boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :]):
        fields = _Fields(entry)
        item = fields.take(4 if fields.version > 2 else 2)
        kinds[item] = fields.take(6).to_bytes(6)[2:]
    for item in {tile for tiles in _tiles(meta).values() for tile in tiles}.union(kinds):
        if item not in kinds or (kinds[item] == b"hvc1" and not _is_whole_hevc(contents.get(item, []))):
            raise ValueError("a part of the image is missing")


class _Fields:
    """Reads the big-endian numbers of a box that starts with a version and flags."""

    def __init__(self, body: memoryview) -> None:
        self._stream = io.BytesIO(body)
        self.version, self.flags = self.take(1), self.take(3)

    def take(self, size: int) -> int:
        if len(field := self._stream.read(size)) < size:
            raise ValueError("its header is cut short")
        return int.from_bytes(field)

    def count(self, size: int, most: int) -> range:
        if (count := self.take(size)) > most:
            raise ValueError(f"its header lists {count} parts; the limit is {most}")
        return range(count)


def _boxes(body: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for _ in range(_MAX_ITEMS):
        if len(body) < 8:
            return
        size, name = struct.unpack_from(">I4s", body)
        start, end = (16, int.from_bytes(body[8:16])) if size == 1 else (8, size or len(body))
        yield name, body[start:end]
        body = body[max(start, end) :]


def _meta(data: bytes) -> dict[bytes, memoryview]:
    return next((dict(_boxes(body[4:])) for name, body in _boxes(memoryview(data)) if name == b"meta"), {})


def _tiles(meta: dict[bytes, memoryview]) -> dict[int, list[int]]:
    """For each item that is put together from others, those others."""
    if b"iref" not in meta:
        return {}
    item = "I" if meta[b"iref"][0] else "H"
    tiles = {}
    for name, body in _boxes(meta[b"iref"][4:]):
        if name == b"dimg":
            whole, count = struct.unpack_from(f">{item}H", body)
            tiles[whole] = list(struct.unpack_from(f">{item}H{count}{item}", body)[2:])
    return tiles


def _contents(meta: dict[bytes, memoryview], data: bytes) -> Iterator[tuple[int, list[memoryview]]]:
    """Each item, with as much of its extents as the file holds."""
    fields = _Fields(meta[b"iloc"])
    (offset_bytes, length_bytes), (base_bytes, index_bytes) = divmod(fields.take(1), 16), divmod(fields.take(1), 16)
    id_bytes = 4 if fields.version > 1 else 2
    for _ in fields.count(id_bytes, _MAX_ITEMS):
        item = fields.take(id_bytes)
        store = meta[b"idat"] if fields.version and fields.take(2) & 15 == 1 else memoryview(data)
        fields.take(2)  # which file holds the data
        base, extents = fields.take(base_bytes), []
        for _ in fields.count(2, _MAX_EXTENTS):
            fields.take(index_bytes if fields.version else 0)
            start, length = base + fields.take(offset_bytes), fields.take(length_bytes)
            extents.append(store[start : start + length if length else None])
            if len(extents[-1]) < length:
                raise ValueError("it ends too soon")
        yield item, extents


def _is_whole_hevc(extents: list[memoryview]) -> bool:
    """Whether these are units that each start with their length, and one of them is a slice of an image."""
    at, units, has_slice = 0, 0, False
    for extent in extents:
        while at + 4 < len(extent):
            length = int.from_bytes(extent[at : at + 4])
            if length < 2 or (units := units + 1) > _MAX_UNITS:
                return False
            has_slice |= extent[at + 4] >> 1 < 32
            at += 4 + length
        at -= len(extent)
    return has_slice and at == 0
