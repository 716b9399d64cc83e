import numpy as np


def weights(seed=0):
    random = np.random.default_rng(seed)
    return {
        "w": random.standard_normal((200, 300), dtype=np.float32),
        "b": random.standard_normal(300, dtype=np.float32),
        "count": np.array(seed, dtype=np.int64),
    }


def blank(arrays):
    return {name: np.zeros_like(array) for name, array in arrays.items()}


def bits(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def nudge(arrays, seed):
    """A sparse step."""
    random = np.random.default_rng(seed)
    arrays["w"].flat[random.choice(arrays["w"].size, 50, replace=False)] += 1
    arrays["count"] += 1
