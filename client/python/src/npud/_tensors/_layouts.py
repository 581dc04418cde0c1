"""The storage that a shape needs, with its strides or in one of CANN's formats."""

import math
from collections.abc import Sequence

from ..errors import InvalidArgumentError

NCHW, ND, NCDHW = 0, 2, 30
# The bytes of these formats are just what the shape and the strides say.
PLAIN_FORMATS = (None, NCHW, ND, NCDHW)

_NHWC, _NC1HWC0, _FRACTAL_Z, _NDHWC, _FRACTAL_NZ, _NDC1HWC0, _FRACTAL_Z_3D = 1, 3, 4, 27, 29, 32, 33
# These variants of FRACTAL_NZ have a fixed block width.
_NZ_WIDTHS = {50: 16, 51: 32, 52: 2, 53: 4, 54: 8}
# For each other format: the ranks that it allows, and the axes that it pads to whole blocks.
_PADDING = {
    _NHWC: ([4], []),
    _NC1HWC0: ([0, 1, 2, 3, 4], [1]),
    _FRACTAL_Z: ([0, 1, 2, 3, 4], [0, 1]),
    _NDHWC: ([5], []),
    _NDC1HWC0: ([5], [1]),
    _FRACTAL_Z_3D: ([5], [0, 1]),
}
_BLOCK = 16

KNOWN_FORMATS = {*PLAIN_FORMATS, _FRACTAL_NZ, *_NZ_WIDTHS, *_PADDING}


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count from the first element to the last, including the gaps."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def base_shape(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """Return the row-major shape whose axes this layout only reorders, if there is one."""
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    base = tuple(shape[axis] for axis in axes)
    steps = zip(axes, row_major_strides(base), strict=True)
    return base if all(strides[axis] == step or shape[axis] <= 1 for axis, step in steps) else None


def storage_bytes(
    npu_format: int | None, shape: Sequence[int], strides: Sequence[int], width: int
) -> int:
    """The size of the storage that a layout needs. `width` is an element's size in bytes."""
    if npu_format is None or npu_format in PLAIN_FORMATS:
        return width * elements_spanned(shape, strides)
    if npu_format not in KNOWN_FORMATS:
        raise InvalidArgumentError(f"npu_format {npu_format} is unknown", "INVALID_FIELD")
    return width * _padded_elements(npu_format, base_shape(shape, strides) or shape, width)


def check_storage(
    npu_format: int | None, shape: Sequence[int], strides: Sequence[int], width: int, nbytes: int
) -> None:
    """Refuse a storage that its format would overrun. `width` is an element's size in bytes."""
    if npu_format is None or npu_format in PLAIN_FORMATS or npu_format not in KNOWN_FORMATS:
        return
    needed = storage_bytes(npu_format, shape, strides, width)
    if nbytes < needed:
        raise InvalidArgumentError(
            f"the shape {tuple(shape)} needs {needed} bytes in npu_format {npu_format}, "
            f"but its storage has {nbytes}",
            "INVALID_FIELD",
            {"value": str(nbytes), "limit": str(needed)},
        )


def _padded_elements(npu_format: int, shape: Sequence[int], width: int) -> int:
    if npu_format in _PADDING:
        ranks, axes = _PADDING[npu_format]
        if len(shape) not in ranks:
            message = f"npu_format {npu_format} cannot hold {len(shape)} dimensions"
            raise InvalidArgumentError(message, "INVALID_FIELD")
        # A shorter shape starts with the channels.
        lengths = list(shape) if len(shape) >= 4 else [1, *shape, 1]
        blocks = dict.fromkeys(axes, _BLOCK)
    else:
        lengths = [*shape, 1, 1][: max(len(shape), 2)]
        blocks = {-2: _BLOCK, -1: _NZ_WIDTHS.get(npu_format, 32 if width == 1 else 16)}
    for axis, block in blocks.items():
        lengths[axis] += -lengths[axis] % block
    return math.prod(lengths)


def in_pairs(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Convert an fp4 layout to PyTorch's, whose element is a byte with two numbers, if possible."""
    if not shape or shape[-1] % 2 or strides[-1] != 1:
        return None
    if 0 in shape:
        pairs = (*shape[:-1], shape[-1] // 2)
        return pairs, row_major_strides(pairs)
    if any(stride % 2 for stride in strides[:-1]):
        return None
    return (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), 1)


def from_pairs(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The reverse of `in_pairs`. The last stride must be 1, unless there are no strides."""
    doubled = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return doubled, (*(2 * stride for stride in strides[:-1]), 1) if strides else ()
