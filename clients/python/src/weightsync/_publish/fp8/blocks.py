"""A matrix as E4M3 codes and a scale for each block, by the arithmetic of Transformers' `Fp8Quantize`."""

from collections.abc import Sequence

import torch

from ..._errors import BadTensorError, quote
from ..._tensors.change import Change
from ..._tensors.dtensor import ShardSlot
from ..._tensors.region import Region
from ..._tensors.slot import CHUNK_ELEMENTS, Bits, Slot
from ..._tensors.torch import TorchSlot, as_bits

BLOCK = 128
CODES = "F8_E4M3"
SCALES = "_scale_inv"
"""After a weight's name."""
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _rows(slot: Slot, width: int, low: int, high: int) -> torch.Tensor:
    """In f32, and cut into blocks across. It may be the caller's own memory."""
    bits = slot.read("F32", low * width, high * width)
    tensor = torch.tensor(bits, device="cpu") if slot.device is None else bits
    return tensor.view(torch.float32).view(high - low, -1, BLOCK)


def _factors(slot: Slot, height: int, width: int) -> torch.Tensor:
    """What each block is multiplied by. A NaN stays, so that the daemon refuses it."""
    step = BLOCK * max(1, CHUNK_ELEMENTS * (1 if slot.device is None else 16) // (BLOCK * width))
    bands = (_rows(slot, width, low, min(height, low + step)) for low in range(0, height, step))
    factors = _LARGEST / torch.cat([band.view(-1, BLOCK, width // BLOCK, BLOCK).abs().amax((1, 3)) for band in bands])
    return factors.masked_fill(factors.isinf(), 1)


class _Codes(Slot):
    """They are worked out as they are read, so only the scales take memory."""

    def __init__(self, source: Slot, shape: tuple[int, ...]) -> None:
        self._source = source
        self.name, self.dtype, self.shape, self.device = source.name, CODES, shape, source.device
        self.memory = (source.memory, CODES)
        self.factors = _factors(source, *shape) if all(shape) else torch.empty(0, 0, device=source.device or "cpu")

    def converts(self, dtype: str) -> bool:
        return dtype == CODES

    def read(self, dtype: str, start: int, stop: int) -> Bits:
        width = self.shape[1] or BLOCK
        low, high = start // width, -(-stop // width)
        if self.factors.numel():
            factors = self.factors[torch.arange(low, high, device=self.factors.device) // BLOCK]
            scaled = _rows(self._source, width, low, high) * factors.unsqueeze(2)
        else:
            scaled = self.factors
        codes = as_bits(scaled.clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn))
        codes = codes.view(-1)[start - low * width : stop - low * width]
        return codes.numpy() if self.device is None else codes

    def check(self, changes: Sequence[Change]) -> None:
        raise BadTensorError(f"The codes of {quote(self.name)} cannot be written.")

    write = check


class _ShardOfCodes(ShardSlot):
    def __init__(self, source: Slot, region: Region, local: _Codes) -> None:
        self._local = local  # type: ignore[assignment]
        self.name, self.dtype, self.shape, self.device = source.name, CODES, source.shape, source.device
        self.memory, self.region = (source.memory, CODES, self.shape, region), region


def _in_blocks(name: str, shape: tuple[int, ...], region: Region) -> Region:
    """Which blocks a rank has. FSDP1 and ZeRO-3 cut a matrix as a vector."""
    axes, units = region.axes, [BLOCK, BLOCK]
    if len(axes) == 1:
        axes, units = (axes[0], ((0, shape[1]),)), [BLOCK * shape[1], BLOCK]
    if any(end % unit for runs, unit in zip(axes, units) for run in runs for end in run):
        raise BadTensorError(
            f"The shards of {quote(name)}, which is {list(shape)}, cut through its blocks of {BLOCK} by {BLOCK}. "
            "Shard it over fewer ranks, name it in `unquantized`, or give one rank the whole tensors as pairs."
        )
    blocks = tuple(tuple((start // unit, stop // unit) for start, stop in runs) for runs, unit in zip(axes, units))
    return Region((shape[0] // BLOCK, shape[1] // BLOCK), blocks)


def quantized(name: str, slot: Slot) -> dict[str, Slot]:
    """Its sides are multiples of the block's."""
    if not slot.region:
        codes = _Codes(slot, slot.shape)
        return {name: codes, name + SCALES: TorchSlot(name + SCALES, 1.0 / codes.factors)}
    blocks = _in_blocks(name, slot.shape, slot.region)
    axes = tuple(tuple((start * BLOCK, stop * BLOCK) for start, stop in runs) for runs in blocks.axes)
    region = Region(slot.shape, axes)
    codes = _Codes(slot.local, region.local_shape)
    scales = ShardSlot(name + SCALES, blocks.shape, blocks, 1.0 / codes.factors, name + SCALES)
    return {name: _ShardOfCodes(slot, region, codes), name + SCALES: scales}
