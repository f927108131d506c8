"""Products of rows with a fixed matrix, equal to the last bit whatever block a row is in.

BLAS cannot serve here: it sums in another order for one row than for many, and for the rows at a
block's edge. Equal images would then not tie, and a guard could reject the very row that set its
threshold. This kernel gives every entry the same chain of multiply-adds. The matrix is laid out
for it once, when it is fitted, and its trailing zeros are skipped, which halves a triangular one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike

from oodlake.metrics.detectors.numeric.vectors import for_kernel, subtract
from oodlake.metrics.kernels import intrinsic, kernel

PANEL = 64  # vectors that lie side by side in a packed matrix; part of the format of saved states
_TILE_ROWS = 6  # with the panel's columns, these sums fill the vector registers
_VECTOR_BYTES = 64
_DEPTH = 256  # terms summed in registers at a time
_NARROW = 64


def product_type(width: int, precise: bool = False) -> type[np.floating]:
    """float32, unless the caller found that too coarse or the rows are too narrow to gain by it."""
    return np.float64 if precise or width <= _NARROW else np.float32


def packed_shape(count: int, width: int) -> tuple[int, int, int]:
    return -(-count // PANEL), width, PANEL


def pack(vectors: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The (count, width) vectors in the layout that `product` reads."""
    packed = _aligned(packed_shape(*vectors.shape), dtype)
    packed[-1:] = 0
    pack_into(packed, 0, vectors)
    return packed


def pack_into(packed: np.ndarray, first: int, vectors: np.ndarray) -> None:
    """Writes the vectors as numbers `first`, `first + 1`, ... of a packed matrix."""
    done = 0
    while done < len(vectors):
        panel, column = divmod(first + done, PANEL)
        part = vectors[done : done + PANEL - column]
        packed[panel, :, column : column + len(part)] = part.T
        done += len(part)


def unpack(packed: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The packed vectors with these numbers, as rows."""
    return packed[numbers // PANEL, :, numbers % PANEL]


def product(rows: np.ndarray, packed: np.ndarray, centre: np.ndarray | None = None) -> np.ndarray:
    """`(rows - centre) @ vectors.T`, followed by columns of zeros up to a multiple of PANEL."""
    if rows.shape[1] != packed.shape[1]:
        raise ValueError(f"rows of width {rows.shape[1]} meet vectors of width {packed.shape[1]}")
    if centre is not None:
        rows = subtract(rows, centre, np.empty(rows.shape, packed.dtype))
    whole_tiles = -(-len(rows) // _TILE_ROWS) * _TILE_ROWS
    out = _aligned((whole_tiles, len(packed) * PANEL), packed.dtype)
    _multiply(for_kernel(rows.astype(packed.dtype, copy=False)), for_kernel(packed), out)
    return out[: len(rows)]


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    memory = np.empty(size + _VECTOR_BYTES, np.uint8)
    start = -memory.__array_interface__["data"][0] % _VECTOR_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


@kernel()
def _multiply(rows: np.ndarray, packed: np.ndarray, out: np.ndarray) -> None:
    for panel in range(len(packed)):
        depth = _depth_without_zeros(packed, panel)
        used = _columns_without_zeros(packed, panel, depth)
        if used < PANEL:
            out[:, panel * PANEL + used : (panel + 1) * PANEL] = 0
        for start in range(0, depth, _DEPTH):
            for row in range(0, len(rows), _TILE_ROWS):
                _add_tile(rows, packed, out, row, panel, used, start, min(start + _DEPTH, depth))


@kernel()
def _columns_without_zeros(packed: np.ndarray, panel: int, depth: int) -> int:
    for used in range(PANEL, 0, -1):
        for term in range(depth):
            if packed[panel, term, used - 1] != 0:
                return used
    return 0


@kernel()
def _depth_without_zeros(packed: np.ndarray, panel: int) -> int:
    for depth in range(packed.shape[1], 1, -1):
        used = False
        for column in range(PANEL):
            used |= packed[panel, depth - 1, column] != 0
        if used:
            return depth
    return 1


@intrinsic
def _add_tile(
    typing: Any,
    rows: Any,
    packed: Any,
    out: Any,
    row: Any,
    panel: Any,
    used: Any,
    start: Any,
    stop: Any,
) -> Any:
    """Adds terms `start:stop` of a few rows times one panel to `out`; the first terms overwrite it.

    Numba has no vector type and will not keep a tile of sums in registers, so this is LLVM IR.
    """
    return types.void(rows, packed, out, *[types.intp] * 5), _emit_tile


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    rows, packed, out = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:3], arguments, strict=False)
    )
    first_row, panel, used, start, stop = arguments[3:]
    bits = signature.args[0].dtype.bitwidth
    lanes = 8 * _VECTOR_BYTES // bits
    vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), lanes)
    zero, lane_zero = vector(None), ir.VectorType(ir.IntType(32), lanes)(None)
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f{bits}"
    )
    # AVX-512 has registers for four vectors a row; AVX2 and NEON for one.
    across = 4 if "+avx512f" in context.codegen().magic_tuple()[2] else 1
    index = start.type

    def entry(array: Any, *place: Any) -> Any:
        offset = place[0]
        for length, step in zip(shape_of(array)[1:], place[1:], strict=True):
            offset = builder.add(builder.mul(offset, length), step)
        return builder.gep(array.data, [offset])

    def shape_of(array: Any) -> Any:
        return cgutils.unpack_tuple(builder, array.shape)

    def vectors_at(pointer: Any) -> list[Any]:
        places = (builder.gep(pointer, [index(v * lanes)]) for v in range(across))
        return [builder.bitcast(place, vector.as_pointer()) for place in places]

    numbers = [builder.add(first_row, index(r)) for r in range(_TILE_ROWS)]
    # Past the last row the tile repeats its first, and `out` has spare rows for the results.
    exists = [builder.icmp_signed("<", number, shape_of(rows)[0]) for number in numbers]
    sources = [builder.select(e, n, first_row) for e, n in zip(exists, numbers, strict=True)]
    sums = [[cgutils.alloca_once(builder, vector) for _ in range(across)] for _ in numbers]
    columns = cgutils.for_range_slice(builder, index(0), used, index(across * lanes))
    with columns as (column, _):
        for row_sums in sums:
            for total in row_sums:
                builder.store(zero, total)
        with cgutils.for_range_slice(builder, start, stop, index(1)) as (term, _):
            places = vectors_at(entry(packed, panel, term, column))
            weights = [builder.load(place, align=1) for place in places]
            for source, row_sums in zip(sources, sums, strict=True):
                value = builder.load(entry(rows, source, term))
                spread = builder.insert_element(zero, value, index(0))
                spread = builder.shuffle_vector(spread, zero, lane_zero)
                for weight, total in zip(weights, row_sums, strict=True):
                    added = builder.call(multiply_add, [spread, weight, builder.load(total)])
                    builder.store(added, total)
        out_column = builder.add(builder.mul(panel, index(PANEL)), column)
        is_first = builder.icmp_signed("==", start, index(0))
        for number, row_sums in zip(numbers, sums, strict=True):
            places = vectors_at(entry(out, number, out_column))
            for place, total in zip(places, row_sums, strict=True):
                earlier = builder.select(is_first, zero, builder.load(place, align=1))
                builder.store(builder.fadd(earlier, builder.load(total)), place, align=1)
