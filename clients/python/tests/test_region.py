import numpy as np

from weightsync._region import Region, chunk, joined, tile


def test_a_region_agrees_with_numpys_indexing():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(random.integers(1, 7, random.integers(1, 4)).tolist())
        picks = [np.flatnonzero(random.random(size) < random.choice([0.6, 1])).tolist() for size in shape]
        region = Region(shape, tuple(joined(tuple((at, at + 1) for at in each)) for each in picks))
        numbers = np.arange(np.prod(shape))
        expected = numbers.reshape(shape)[np.ix_(*picks)].reshape(-1)
        assert np.array_equal(region.take(numbers), expected)
        assert np.array_equal(region.to_whole(np.arange(region.size)), expected)
        mine, local = region.to_local(numbers)
        assert np.array_equal(numbers[mine], expected) and np.array_equal(local, np.arange(region.size))
        whole = np.full_like(numbers, -1)
        region.put(whole, expected)
        assert np.array_equal(whole, np.where(mine, numbers, -1))
        low = int(random.integers(shape[0]))
        high = int(random.integers(low, shape[0])) + 1
        part, span = region.rows(low, high)
        assert np.array_equal(part.take(numbers.reshape(shape)[low:high].reshape(-1)), expected[span])


def test_chunks_tile_and_others_do_not():
    def rows(*runs):
        return [Region((5,), (each,)) for each in runs if each]

    assert [chunk(((0, 5),), 4, at) for at in range(4)] == [((0, 2),), ((2, 4),), ((4, 5),), ()]
    assert tile(rows(((0, 1), (3, 5)), ((1, 3),)), (5,))
    assert not tile(rows(((0, 2),), ((3, 5),)), (5,))
    assert not tile(rows(((0, 3),), ((2, 4),)), (5,))
