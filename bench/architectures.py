"""Publishes every architecture of Transformers that can be built tiny, by folder and by object.

    python bench/architectures.py [--sample N [--seed S]] [MODEL_TYPE...]

Each line is one architecture: `exact`, `refused` with an error or a warning, or `WRONG`. It exits with 1 on any of the
last. A copy is exact if every parameter and buffer that the model saves has the publisher's bits, and if a
follower that served a request before the update then answers it as a fresh load does. `exact, not run` has no request.
"""

import argparse
import copy
import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from mirrored_mesh import MirroredMesh, mirrored_mesh
from tiny_models import architectures, randomise, requests, tiny_model
from torch.utils._pytree import tree_leaves

import weightsync

PER_MESH = 60


def difference(publisher: Any, other: Any) -> str | None:
    theirs = other.state_dict()
    unsaved = publisher._keys_to_ignore_on_save or ()
    names = [name for name in publisher.state_dict() if name not in unsaved]
    ours = publisher.state_dict()
    return next((name for name in names if name not in theirs or not torch.equal(ours[name], theirs[name])), None)


@torch.no_grad()
def step(model: Any) -> None:
    unsaved = model._keys_to_ignore_on_save or ()
    for name, parameter in model.named_parameters():
        if name not in unsaved and parameter.is_floating_point():
            parameter[torch.rand(parameter.shape) < 0.02] += 1


def reloaded(model: Any, folder: Path) -> Any:
    return type(model).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def answer(model: Any, request: dict[str, Any]) -> list[bytes]:
    torch.manual_seed(0)
    return [each.numpy().tobytes() for each in tree_leaves(model(**request)) if torch.is_tensor(each)]


def request_for(model: Any) -> dict[str, Any] | None:
    for request in requests(model):
        with suppress(Exception):
            if answer(copy.deepcopy(model), request):
                return request
    return None


def follow_two_versions(mesh: MirroredMesh, name: str, trainer: Any, first: Any, request: Any) -> str | None:
    """`first` is a folder or the trainer. The second version is a sparse step of the trainer."""
    served = copy.deepcopy(trainer)
    randomise(served)
    mirror = mesh.publish(name, first)
    with mesh.reader.follow(name, served) as follower:
        with follower.read():
            wrong = difference(trainer, served) or difference(trainer, reloaded(trainer, mirror))
            before = request and answer(served, request)
        step(trainer)
        fresh = reloaded(trainer, mesh.publish(name, trainer))
        wrong = wrong or difference(trainer, fresh)
        with follower.read():
            if before and answer(served, request) != answer(fresh, request):
                return "its outputs"
            # Serving may have changed both, alike.
            return wrong or difference(fresh, served)


def judge(attempt: Callable[[], str | None], request: Any) -> tuple[str, str]:
    try:
        wrong = attempt()
    except (weightsync.WeightSyncError, weightsync.WeightSyncWarning) as error:
        return "refused", str(error)[:300]
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"[:300]
    return ("WRONG", wrong) if wrong else ("exact" if request else "exact, not run", "")


def try_architecture(mesh: MirroredMesh, kind: str, class_name: str) -> dict[str, tuple[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            built = tiny_model(class_name)
        except Exception:
            return {"skipped": ("cannot be built tiny", "")}
        try:
            built.save_pretrained(folder)
            trainer = reloaded(built, folder)
            lost = difference(built, trainer)
        except Exception as error:
            lost = type(error).__name__
        if lost:
            return {"skipped": ("does not survive its own save_pretrained", lost)}
        request = request_for(trainer)
        return {
            "folder": judge(lambda: follow_two_versions(mesh, f"{kind}-folder", trainer, folder, request), request),
            "object": judge(lambda: follow_two_versions(mesh, f"{kind}-object", built, built, request), request),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", weightsync.WeightSyncWarning)
    torch.set_num_threads(1)
    chosen = [(kind, name) for kind, name in architectures().items() if kind in given.kinds or not given.kinds]
    if given.sample:
        chosen = random.Random(given.seed).sample(chosen, len(chosen))[: given.sample]
    counts: Counter[str] = Counter()
    for start in range(0, len(chosen), PER_MESH):
        with mirrored_mesh() as mesh:
            for kind, class_name in chosen[start : start + PER_MESH]:
                outcomes = try_architecture(mesh, kind, class_name)
                counts.update(f"{way}: {outcome}" for way, (outcome, _) in outcomes.items())
                print(kind, *(f"| {way}: {outcome} {why}" for way, (outcome, why) in outcomes.items()), flush=True)
    print(f"\n{len(chosen)} architectures of Transformers {transformers.__version__}")
    for label, count in sorted(counts.items()):
        print(f"{count:5} {label}")
    return int(any("WRONG" in label for label in counts))


if __name__ == "__main__":
    sys.exit(main())
