"""What `quantize` does to one publish."""

import json
from collections.abc import Mapping, Sequence

from ..._control.frames import Layout, Spec
from ..._errors import BadArgumentError, BadTensorError, listed, quote, warn
from ..._libraries.settings import parsed
from ..._tensors.dtypes import WIDE_FLOATS
from ..._tensors.names import matches
from ..._tensors.slot import Slot
from ..offer import Head, Offer
from .blocks import BLOCK, CODES, SCALES, quantized
from .layers import described, is_linear_by_name, linear_weights, settled, spared_layers

_CONFIG = "config.json"
_SCHEME = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def _coded(layout: Layout) -> set[str]:
    return {name for name, spec in layout.items() if spec.dtype == CODES and name + SCALES in layout}


class Quantizer:
    """A model that is in FP8 keeps its layout. Otherwise the module says what is linear, or else its config does."""

    def __init__(self, head: Head | None, spared: Sequence[str]) -> None:
        """Of a head that has no layout, only the files stay."""
        self._spared, self._heads_config = spared, head.files.get(_CONFIG, b"") if head else b""
        self._as_before = _coded(head.layout) if head else set()
        self._chosen = self._as_before or None
        """None if only their names can tell."""
        self._misfits: list[str] = []
        self._model, self._config = Offer({}), b""
        scales = {name + SCALES for name in self._as_before}
        layout = {name: spec for name, spec in head.layout.items() if name not in scales} if head else {}
        self.head = Head(layout, head.companions, head.files) if head and layout else None
        """The model as the caller's tensors have it: without scales."""

    def plan(self, offer: Offer, files: Mapping[str, bytes], keeps_files: bool) -> None:
        """Of pairs, the offer is empty."""
        config = files.get(_CONFIG, self._heads_config if keeps_files and not self._as_before else b"")
        if "adapter_config.json" in files or (config and "model_type" not in parsed(config)):
            raise BadArgumentError("`quantize` is for whole models of Transformers, and plain ones. Leave it out.")
        self._model, self._config = offer, config
        if self._as_before:
            return
        shapes = {name: slot.shape for name, slot in offer.slots.items()}
        if config and not offer.modules:
            self._model, saved = described(config)
            shapes = shapes or dict(saved)
            # Under these, experts that come fused are taken apart.
            layout = {name: Spec(name, "", shape) for name, shape in saved.items()}
            self.head = self.head or Head(layout, [], {_CONFIG: config})
        if self._model.modules:
            linear = linear_weights(self._model)
            chosen = {name for name, shape in shapes.items() if name in linear and self._is_wanted(name, shape)}
            self._chosen = settled(self._model, shapes, linear & shapes.keys(), chosen)

    def slots(self, given: Mapping[str, Slot]) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for name, slot in given.items():
            is_linear = is_linear_by_name(name) if self._chosen is None else name in self._chosen
            is_wanted = is_linear and slot.dtype in WIDE_FLOATS and self._is_wanted(name, slot.shape)
            slots |= quantized(name, slot) if is_wanted else {name: slot}
        return slots

    def files(self, layout: Layout) -> dict[str, bytes]:
        """Once all tensors have been given."""
        coded = _coded(layout)
        misfits = f"{listed(map(quote, self._misfits))}, which cannot be cut into blocks of {BLOCK} by {BLOCK}"
        if idle := [each for each in self._spared if not any(matches(name, each) for name in layout)]:
            remedy = "A pattern covers the whole name, and * matches anything."
            raise BadArgumentError(f"No tensor matches {quote(idle[0])}, which was to be spared. {remedy}")
        if not coded and not self._as_before:
            cause = f"It would have to spare {misfits}" if self._misfits else "No linear layer in floats is left"
            raise BadTensorError(f"Nothing can be quantised. {cause}. Leave `quantize` out.")
        if self._misfits and not self._as_before:
            warn(f"Left unquantised: {misfits}, and any layers that loaders join with them.")
        if not self._config:
            return {}
        scheme = parsed(self._heads_config).get("quantization_config") if self._as_before else None
        if not scheme:
            shapes = {name: spec.shape for name, spec in layout.items()}
            scheme = _SCHEME | {"modules_to_not_convert": spared_layers(self._model, shapes, coded)}
        return {_CONFIG: json.dumps(json.loads(self._config) | {"quantization_config": scheme}, indent=2).encode()}

    def _is_wanted(self, name: str, shape: tuple[int, ...]) -> bool:
        if len(shape) < 2 or any(matches(name, pattern) for pattern in self._spared):
            return False
        if not (fits := len(shape) == 2 and all(side and side % BLOCK == 0 for side in shape)):
            self._misfits.append(name)
        return fits
