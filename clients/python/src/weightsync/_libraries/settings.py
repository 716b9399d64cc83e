"""Whether the same tensors mean here what they meant to their publisher."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import LayoutMismatchError, listed, quote

BASE_FILE = "weightsync-base.json"
_FILES = re.compile(rf"(^|/)((adapter_|scheduler_)?config\.json|{BASE_FILE})$")
_LABELS = re.compile(
    # Where it came from, and how it is stored or run
    r"_.*|.*(version|_path|_or_path)|architectures|auto_map(ping)?|revision|(torch_)?dtype|quantization_config"
    r"|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|chunk_size_feed_forward|pretraining_tp"
    r"|use_.*(kernels?|flash.*|scan|mambapy)|.*_implementation|num_logits_to_keep|.*suppress_tokens|forced_.*"
    r"|id2label|label2id|problem_type|task_specific_params|tie_word_embeddings|(bos|eos|pad|sep)_token_id"
    # How it is initialised and trained
    r"|.*(dropout|pdrop|layerdrop|drop_path|drop_rate|initializer|jitter|checkpointing).*|(.*_)?loss(_.*)?|init_std"
    r"|mask_(time|feature)_.*|apply_spec_augment|.*_cost"
)
_DEPTH = re.compile("layers?$|layer_types|depths?$")

Difference = tuple[str, Any, Any]
"""A setting's name, the model's value and the caller's."""


class Check(NamedTuple):
    file: str
    subject: object
    """Equal for as long as the caller's side stays the same."""
    compare: Callable[[dict[str, Any]], Iterable[Difference]]


def settings_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if _FILES.search(name)]


def parsed(content: bytes) -> dict[str, Any]:
    """Empty for what no library would read. Transformers writes infinity as an object."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(content, object_hook=lambda it: float(it["__float__"]) if "__float__" in it else it))
    return {}


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda each: sorted(each) if isinstance(each, set) else str(each)))


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[Difference]:
    """Every setting counts unless it is known only to label. One that is off is as one that is absent."""
    for key in sorted(theirs.keys() | ours.keys()):
        one, other = as_json(theirs.get(key)), as_json(ours.get(key))
        if (one or None) != (other or None) and not _LABELS.fullmatch(key):
            yield key, one, other


class Agreement:
    """It compares again only when a file or the caller's side has changed."""

    def __init__(self, may_differ: Collection[str] = ()) -> None:
        self._may_differ = [may_differ] if isinstance(may_differ, str) else list(may_differ)
        self._agreed: dict[str, object] = {}

    def check(self, model: str, checks: Iterable[Check], files: Mapping[str, bytes], is_part: bool) -> None:
        """Weights that are a part of the model, or have it as a part, may have another depth."""
        for file, subject, compare in checks:
            if file not in files or self._agreed.get(file) == (files[file], subject):
                continue
            saved = parsed(files[file])
            found = [
                each
                for each in (compare(saved) if saved else ())
                if set(each[0].split(".")).isdisjoint(self._may_differ) and not (is_part and _DEPTH.search(each[0]))
            ]
            if found:
                told = (f"{key} is {quote(theirs)} there and {quote(ours)} here" for key, theirs, ours in found)
                keys = sorted({key.partition(".")[0] for key, _, _ in found})
                raise LayoutMismatchError(
                    f"These weights would compute something else than {quote(model)}: {listed(told)}. Build the "
                    f"module as the publisher did, as from a mirror. If this is meant, pass may_differ={keys}.",
                    details={"settings": keys},
                )
            self._agreed[file] = (files[file], subject)
