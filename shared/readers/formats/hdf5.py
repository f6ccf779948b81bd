"""Lists the variables of a MATLAB 7.3 file. Only the child process of `matlab_hdf5` imports it."""

import io
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import MAX_FILE_BYTES, DecodedImage
from rangeline.shared.readers.formats.matlab_variables import (
    MAX_VARIABLES,
    Container,
    Variable,
    select_chip_variable,
)


def decode_hdf5(content: bytes, window: PixelWindow | None) -> DecodedImage:
    """Decode the chip in the MATLAB 7.3 file `content`, in this process."""
    with h5py.File(io.BytesIO(content), "r") as hdf5:
        return select_chip_variable(_list_group(hdf5, ""), window)


def _list_group(group: Any, prefix: str) -> Iterator[Variable | Container]:
    """Yield the members of an HDF5 `group`, with `prefix` before each name."""
    for name in group:
        if name in ("#refs#", "#subsystem#"):  # storage for the members of cells and objects
            continue
        # Links and external storage would let a file read other files on the host.
        is_internal = isinstance(group.get(name, getlink=True), h5py.HardLink)
        yield _parse_node(group[name], prefix + name) if is_internal else Container(prefix + name)


def _list_references(dataset: Any) -> Iterator[Variable | Container]:
    """Yield the objects that `dataset` refers to, named `{1}`, `{2}` and so on."""
    for number, reference in enumerate(np.ravel(dataset[()]), 1):
        yield _parse_node(dataset.file[reference], f"{{{number}}}")


def _parse_node(node: Any, name: str) -> Variable | Container:
    """Describe an HDF5 group or dataset as a MATLAB variable, without loading its values."""
    if "MATLAB_sparse" in node.attrs or "MATLAB_object_decode" in node.attrs:
        return Container(name)
    if isinstance(node, h5py.Group):
        return Container(name, partial(_list_group, node, "."))
    if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
        return Container(name)
    if "MATLAB_empty" in node.attrs:  # the dataset holds the dimensions, not values
        return Variable(name, (0, 0), False, partial(np.empty, (0, 0)))
    if h5py.check_ref_dtype(node.dtype) is h5py.Reference:  # a cell array or struct array field
        is_listable = node.size <= MAX_VARIABLES
        return Container(name, partial(_list_references, node) if is_listable else None)
    is_numeric = "MATLAB_int_decode" not in node.attrs
    return Variable(name, node.shape[::-1], is_numeric, partial(_load_array, node))


def _load_array(dataset: Any) -> NDArray[Any]:
    """Load a numeric `dataset` of at most `MAX_FILE_BYTES`, in MATLAB's axis order."""
    dtype = dataset.dtype
    field_dtypes = [dtype[name] for name in dtype.names] if dtype.names else [dtype]
    if any(field_dtype.kind not in "cfiu" for field_dtype in field_dtypes):
        raise InvalidInputError(f"{dataset.name[1:]} holds {dtype}, not numbers.")
    if max(dataset.size, math.prod(dataset.chunks or ())) * dtype.itemsize > MAX_FILE_BYTES:
        raise InvalidInputError(
            f"{dataset.name[1:]} unpacks to more than {MAX_FILE_BYTES:,} bytes."
        )
    values: NDArray[Any] = np.asarray(dataset).T  # HDF5 stores MATLAB's axes in reverse order
    return values["real"] + 1j * values["imag"] if dtype.names else values
