"""What tensors' names say: which file each is in, and which wrappers it was seen through."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

MAIN = ""
"""The file of the tensors that have plain names. Any other's are `PATH::NAME`, or `PATH::` if it is not parsed."""

_QUALIFIED = re.compile(r"([^:]+\.safetensors)::|([^:]+)::$")
_MARKS = "_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module"
_WRAPPERS = re.compile(rf"(?<![^.])(?:{_MARKS})\.")
_ANY_WRAPPER = re.compile(rf"(?<![^.])(?:module|{_MARKS})\.")
_WEIGHT_NORM = re.compile(r"(?<![^.])parametrizations\.(\w+)\.original([01])$")
SCALE = re.compile(r"(weight\.)?[^.]*(scale|absmax|amax|quant_map|SCB|_weight_as_)[^.]*$|[^.]*scale\.weight$")
"""The end of a name that may be of a quantised weight's scale. What comes before it is the layer's."""


def qualify(file: str, name: str) -> str:
    return name if file == MAIN else f"{file}::{name}"


def file_of(name: str) -> str:
    found = _QUALIFIED.match(name) if "::" in name else None
    return (found[1] or found[2]) if found else MAIN


def folder_of(file: str) -> str:
    """With its last slash."""
    return file[: file.rfind("/") + 1]


def layer_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def is_variant(file: str) -> bool:
    return re.search(r"(^|/)(model|diffusion_pytorch_model)\.\w+\.safetensors$", file) is not None


def without_marks(name: str) -> str:
    """Less what torch.compile, activation checkpointing and FSDP add."""
    return _WRAPPERS.sub("", name) if "_mod" in name else name


def is_wrapped(name: str) -> bool:
    return name.startswith("module.") or _WRAPPERS.search(name) is not None


def matches(name: str, pattern: str) -> bool:
    """As the round policy's `exclude`: a pattern covers the whole name, and only `*` is special."""
    first, *parts = pattern.split("*")
    if not parts:
        return name == first
    if not name.startswith(first):
        return False
    rest = name[len(first) :]
    for part in parts[:-1]:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return rest.endswith(parts[-1])


def _bare(name: str) -> str:
    """Without wrappers, and with a weight norm's tensors as torch first named them."""
    return _WEIGHT_NORM.sub(lambda found: f"{found[1]}_{'gv'[int(found[2])]}", _ANY_WRAPPER.sub("", name))


def pair_names(theirs: Iterable[str], ours: Collection[str]) -> dict[str, str]:
    """Each of their names, and ours for the same tensor: equal, or else the only one that is equal when bare."""
    pairs = {name: name if name in ours else None for name in theirs}
    left = {name: _bare(name) for name, paired in pairs.items() if paired is None}
    if left:
        spare = [(_bare(name), name) for name in ours if name not in pairs]
        counts = Counter(left.values()) + Counter(bare for bare, _ in spare)
        by_bare = dict(spare)
        pairs |= {name: by_bare[bare] for name, bare in left.items() if counts[bare] == 2 and bare in by_bare}
    return {name: paired for name, paired in pairs.items() if paired is not None}
