"""Decodes MATLAB files of versions 5 to 7.

SciPy is not used, because its compiled reader trusts the sizes and type codes in a file, and
servers read untrusted files.
"""

import struct
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import MAX_FILE_BYTES, DecodedImage
from rangeline.shared.readers.formats.matlab_variables import (
    MAX_NAME_CHARACTERS,
    Container,
    Variable,
    select_chip_variable,
)

_HEADER_BYTES: Final = 128
_COMPRESSED_TYPE: Final = 15
_COMPLEX_FLAG: Final = 0x800
_LOGICAL_FLAG: Final = 0x200
_CELL_CLASS: Final = 1
_STRUCT_CLASS: Final = 2
_TEXT_CLASS: Final = 4
_OPAQUE_CLASS: Final = 17
_NUMERIC_CLASSES: Final = dict(
    enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 6)
)
_ELEMENT_TYPES: Final = {
    **dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4"], 1)),
    9: "f8",
    12: "i8",
    13: "u8",
    **dict(enumerate(["u1", "u2", "u4"], 16)),  # UTF-8, -16 and -32
}


def decode_matlab(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    return select_chip_variable(_iterate_variables(file.read()), window)


def _iterate_variables(data: bytes) -> Iterator[Variable | Container]:
    """Yield the top-level variables of a file, decompressing at most `MAX_FILE_BYTES` in total."""
    byte_order = "<" if data[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">"
    remaining_bytes = MAX_FILE_BYTES
    for type_code, body in _iterate_elements(memoryview(data)[_HEADER_BYTES:], byte_order):
        if type_code == _COMPRESSED_TYPE:
            decompressor = zlib.decompressobj()
            decompressed = decompressor.decompress(body, remaining_bytes + 1)
            if (remaining_bytes := remaining_bytes - len(decompressed)) < 0:
                raise InvalidInputError(
                    f"unpacks to more than {MAX_FILE_BYTES:,} bytes. Save the chip alone in a file."
                )
            if not decompressor.eof:
                raise ValueError("a compressed variable ends before its checksum")
            _, body = next(_iterate_elements(memoryview(decompressed), byte_order))
        yield _parse_variable(body, byte_order)


def _parse_variable(
    body: memoryview, byte_order: str, name: str | None = None
) -> Variable | Container:
    """Parse one matrix element. `name` is passed for a container's member, which stores none."""
    if not body:  # an unassigned member
        return Variable(name or "", (0, 0), False, partial(np.empty, (0, 0)))
    fields = list(islice(_iterate_elements(body, byte_order), 5))
    (flags,) = struct.unpack_from(byte_order + "I", fields[0][1])
    matlab_class = flags & 0xFF
    if name is None:  # an opaque object has no dimensions before its name
        name = _decode_name(fields[1 if matlab_class == _OPAQUE_CLASS else 2][1])
    if matlab_class == _STRUCT_CLASS:
        return Container(name, partial(_list_struct_fields, body, byte_order))
    if matlab_class == _CELL_CLASS:
        return Container(name, partial(_list_cells, body, byte_order))
    if matlab_class != _TEXT_CLASS and matlab_class not in _NUMERIC_CLASSES:
        return Container(name)
    shape = tuple(np.frombuffer(fields[1][1], byte_order + "i4")[:32].tolist())
    parts = fields[3 : 5 if flags & _COMPLEX_FLAG else 4]
    load = partial(_load_array, parts, byte_order, shape, _NUMERIC_CLASSES.get(matlab_class, "u4"))
    return Variable(name, shape, matlab_class != _TEXT_CLASS and not flags & _LOGICAL_FLAG, load)


def _list_cells(body: memoryview, byte_order: str) -> Iterator[Variable | Container]:
    for number, (_, cell) in enumerate(islice(_iterate_elements(body, byte_order), 3, None), 1):
        yield _parse_variable(cell, byte_order, f"{{{number}}}")


def _list_struct_fields(body: memoryview, byte_order: str) -> Iterator[Variable | Container]:
    elements = (content for _, content in islice(_iterate_elements(body, byte_order), 3, None))
    (name_bytes,) = struct.unpack_from(byte_order + "I", next(elements))
    names = next(elements)
    for index, field in enumerate(elements):
        element_index, offset = divmod(index * name_bytes, len(names))
        subscript = f"({element_index + 1})" if element_index else ""
        name = _decode_name(names[offset : offset + name_bytes])
        yield _parse_variable(field, byte_order, f"{subscript}.{name}")


def _decode_name(content: memoryview) -> str:
    return str(content[:MAX_NAME_CHARACTERS], "latin-1").partition("\0")[0]


def _iterate_elements(data: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield (type code, content) for each data element in `data`."""
    while data:
        type_code, size_bytes = struct.unpack_from(byte_order + "II", data)
        if packed_bytes := type_code >> 16:  # up to four bytes are packed into the tag itself
            yield type_code & 0xFFFF, data[4 : 4 + packed_bytes]
            data = data[8:]
        elif size_bytes > len(data) - 8:
            raise ValueError("it ends within a variable")
        else:
            yield type_code, data[8 : 8 + size_bytes]
            data = data[
                8 + size_bytes + (0 if type_code == _COMPRESSED_TYPE else -size_bytes % 8) :
            ]


def _load_array(
    parts: list[tuple[int, memoryview]], byte_order: str, shape: tuple[int, ...], dtype: str
) -> NDArray[Any]:
    """Build a column-major array from the elements of its real and optional imaginary `parts`."""
    real, *imaginary = (
        np.frombuffer(body, byte_order + _ELEMENT_TYPES[type_code])
        .reshape(shape, order="F")
        .astype(dtype)
        for type_code, body in parts
    )
    return real + 1j * imaginary[0] if imaginary else real
