"""Groups of torch's dtypes."""

import torch

HALVES = (torch.float16, torch.bfloat16)
WIDE_FLOATS = (torch.float32, torch.float64)
FLOATS = (*HALVES, *WIDE_FLOATS)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INTEGERS)
REALS = (*NUMBERS, torch.bool)
COMPLEX = (torch.complex64, torch.complex128)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
