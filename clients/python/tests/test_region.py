import numpy as np

from weightsync._tensors.change import Change
from weightsync._tensors.region import Region, chunk, joined, tile


def test_a_region_agrees_with_numpys_indexing():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(random.integers(1, 7, random.integers(1, 4)).tolist())
        picks = [np.flatnonzero(random.random(size) < random.choice([0.6, 1])).tolist() for size in shape]
        region = Region(shape, tuple(joined(tuple((at, at + 1) for at in each)) for each in picks))
        numbers = np.arange(np.prod(shape))
        expected = numbers.reshape(shape)[np.ix_(*picks)].reshape(-1)
        start, stop = sorted(random.choice(len(numbers) + 1, 2, replace=False).tolist())
        own = expected[(start <= expected) & (expected < stop)]
        low, high = region.before(start), region.before(stop)
        assert np.array_equal(expected[low:high], own)
        assert all(region.extent[0] <= each < region.extent[1] for each in expected)
        local = region.to_local(Change("I64", start, stop, numbers[start:stop]))
        assert local[1:3] == (low, high) and np.array_equal(local.bits, own)
        whole = np.full(stop - start, -1)
        region.put(whole, own, start)
        assert np.array_equal(whole, np.where(np.isin(numbers, own), numbers, -1)[start:stop])
        if len(own):
            some = np.flatnonzero(random.random(stop - start) < 0.5).astype(np.uint32)
            local = region.to_local(Change("I64", start, stop, numbers[start:stop][some], some))
            assert np.array_equal(local.bits, np.intersect1d(own, some + start))
            assert np.array_equal(expected[local.indices + local.start], local.bits)
            back = region.to_whole(local, start, stop)
            assert np.array_equal(back.indices + back.start, back.bits)


def test_chunks_tile_and_others_do_not():
    def rows(*runs):
        return [Region((5,), (each,)) for each in runs if each]

    assert [chunk(((0, 5),), 4, at) for at in range(4)] == [((0, 2),), ((2, 4),), ((4, 5),), ()]
    assert tile(rows(((0, 1), (3, 5)), ((1, 3),)), (5,))
    assert not tile(rows(((0, 2),), ((3, 5),)), (5,))
    assert not tile(rows(((0, 3),), ((2, 4),)), (5,))
