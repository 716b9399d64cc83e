"""Comparing, scattering and summing, in NumPy and in the torch code that devices run."""

import json
import math
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from weightsync._follow.writer import Writer
from weightsync._patches import runs
from weightsync._patches.baseline import Baselines, Step
from weightsync._patches.sums import source_of, sums_of
from weightsync._tensors.weights import slot_of

VECTORS = json.loads((Path(__file__).resolve().parents[3] / "test/fixtures/block-sums.json").read_text())["vectors"]


@pytest.fixture(params=["numpy", "torch in host memory", "torch as on a device", "cuda"])
def wrap(request, monkeypatch):
    """Makes a tensor of that form which shares an array's memory, or on CUDA, its strides and values."""
    if request.param == "numpy":
        return lambda array: array
    torch = pytest.importorskip("torch")
    if "device" in request.param:
        monkeypatch.setattr("weightsync._tensors.torch.HOST_DEVICE", None)
    if request.param != "cuda":
        return torch.from_numpy
    if not torch.cuda.is_available():
        pytest.skip("There is no GPU.")

    def upload(array):
        host = torch.from_numpy(array)
        return torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device="cuda").copy_(host)

    return upload


def summed(tensors):
    slots = {name: slot_of(name, tensor) for name, tensor in tensors.items()}
    return sums_of([source_of(name, slot, slot.dtype) for name, slot in slots.items()])


def test_the_sums_are_those_of_the_daemons_vectors(wrap):
    tensors = {}
    for vector in VECTORS:
        i = np.arange(vector["length"])
        data = ((7 * i * i + 131 * i + (i >> 8) + 200) % 256).astype(np.uint8)
        for width in (1, 2, 4, 8):
            if len(data) % width == 0:
                tensors[f"{len(data)}:{width}"] = wrap(data.view(f"i{width}"))
    expected = {str(vector["length"]): vector["sums"] for vector in VECTORS}
    for name, sums in summed(tensors).items():
        assert [f"{each:016x}" for each in sums.view(np.uint64).tolist()] == expected[name.partition(":")[0]]


def laid_out(random, shape, dtype):
    """Zeros with strides of any order, and maybe gaps."""
    order, gap = random.permutation(len(shape)), int(random.choice([1, 1, 2]))
    memory = np.zeros([shape[axis] * gap for axis in order], dtype)
    return memory[(*[slice(None, None, gap)] * len(shape), ...)].transpose(np.argsort(order))


def shake(random, array, share):
    bits = array.view(f"u{array.itemsize}")
    noise = random.integers(0, np.iinfo(bits.dtype).max, array.shape, bits.dtype, endpoint=True)
    if array.ndim and random.random() < 0.3:
        # The first rows change much, and the others little.
        share = np.where(np.arange(len(array)) < len(array) // 2, 1, share).reshape(-1, *[1] * (array.ndim - 1))
    np.copyto(bits, noise, where=random.random(array.shape) < share)


@pytest.mark.parametrize("place", ["host", "device"])
def test_what_is_compared_and_then_scattered_is_the_same_and_a_step_outlasts_the_next(wrap, place, monkeypatch):
    for limit, blocks in {"SPAN": 1, "_HOST_RUN": 2, "_DEVICE_PIECE": 2, "_DEVICE_RUN": 4}.items():
        monkeypatch.setattr(runs, f"{limit}_BYTES", blocks * runs.BLOCK_BYTES)
    random = np.random.default_rng(0)
    shapes = [(), (0, 3), (1,), (7,), (3, 5, 11), (257, 9), (65_537,), (3, 100_003), (2, 1, 301, 113)]
    dtypes = ["u1", "i2", "f2", "f4", "i8", "c8"]
    forms = {str(at): (shapes[at % 9], random.choice(dtypes)) for at in range(18)}
    sent, got = ({name: laid_out(random, *form) for name, form in forms.items()} for _ in range(2))
    baselines, earlier, patches = Baselines(place), None, 0
    for _ in range(5):
        for array in sent.values():
            shake(random, array, random.choice([0, 0.001, 0.05, 1]))
        step = Step(baselines, "m")
        slots = {name: slot_of(name, wrap(array)) for name, array in sent.items()}
        step.compare({name: (slot, slot.dtype) for name, slot in slots.items()})
        step.release()
        targets = {name: wrap(array) for name, array in got.items()}
        jobs = {name: (slot_of(name, targets[name]), slots[name].dtype, [*step.changes(name, False)]) for name in got}
        patches += sum(each.indices is not None and len(each.bits) > 0 for job in jobs.values() for each in job[2])
        found, expected = Writer().write(jobs), summed({name: array.copy() for name, array in sent.items()})
        for name, array in sent.items():
            if getattr(targets[name], "is_cuda", False):
                got[name][...] = targets[name].cpu().numpy()
            assert got[name].tobytes() == array.tobytes()
            assert found[name].tobytes() == expected[name].tobytes() == b"".join(map(bytes, step.sums(name)))
            assert sum(each.stop - each.start for each in jobs[name][2]) == math.prod(array.shape)
        if earlier:
            with closing(earlier[0]):
                for name, data in earlier[1].items():
                    assert b"".join(each.bits.tobytes() for each in earlier[0].changes(name, True)) == data
        earlier = (step, {name: array.tobytes() for name, array in sent.items()})
    assert patches > 10
