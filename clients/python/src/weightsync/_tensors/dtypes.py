"""The dtypes of safetensors, which are the daemon's."""

from functools import cache

DTYPES = {
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{(sign or 'i').upper()}{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "bfloat16": "BF16",
    "complex64": "C64",
}
"""The daemon's name for each dtype, by the name that NumPy, ml_dtypes and torch share."""
LIBRARY_NAMES = {ours: theirs for theirs, ours in DTYPES.items()}
WIDE_FLOATS = ("F16", "BF16", "F32", "F64")


@cache
def bits_of(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(dtype.split("_")[0].lstrip("BCFIU"))


def width_of(dtype: str) -> int:
    return bits_of(dtype) // 8


def is_float(dtype: str) -> bool:
    return dtype.startswith(("F", "BF"))
