"""Compares weightsync's merge with Flower's on the same f32 inputs.

Needs `pip install flwr` and `npm run build`. Flower computes in its inputs' dtype, so it runs twice: on the f32
arrays, and on the same values as f64, rounded once at the end.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from flwr.server.strategy.aggregate import aggregate, aggregate_median, aggregate_trimmed_avg

ELEMENTS = 70_000
MERGE = """
import { readFileSync } from 'node:fs'
import { merge } from './dist/src/weights/merge.js'
const { strategy, samples, size } = JSON.parse(process.argv[1])
const all = new Float32Array(new Uint8Array(readFileSync(0)).buffer)
const row = (i) => ({ w: { dtype: 'F32', shape: [size], data: all.subarray(i * size, (i + 1) * size) } })
const { tensors } = merge(row(0), samples.map((samples, i) => ({ tensors: row(i + 1), samples })), { strategy })
process.stdout.write(new Uint8Array(tensors.get('w').data.buffer))
"""
FLOWER = {
    "fedavg": aggregate,
    "median": aggregate_median,
    "trimmed-mean": lambda results: aggregate_trimmed_avg(results, 0.2),
}


def ours(strategy: str, rows: np.ndarray, samples: list[int]) -> np.ndarray:
    job = json.dumps({"strategy": strategy, "samples": samples, "size": ELEMENTS})
    command = ["node", "--input-type=module", "-e", MERGE, job]
    return np.frombuffer(subprocess.check_output(command, input=rows.tobytes(), cwd=Path(__file__).parents[1]), "<f4")


def main() -> int:
    random = np.random.default_rng(0)
    agreed = True
    for strategy, flower in FLOWER.items():
        worst = {"f4": 0.0, "f8": 0.0}
        for learners in (2, 5, 20):
            steps = random.normal(0, 0.1, (learners + 1, ELEMENTS)) * (random.random((learners + 1, ELEMENTS)) < 0.7)
            steps[0] = 0
            rows = (random.normal(size=ELEMENTS) + steps).astype("<f4")
            samples = random.integers(1, 1000, learners).tolist()
            merged = ours(strategy, rows, samples)
            for dtype in ("f4", "f8"):
                [theirs] = flower([([row.astype(dtype)], count) for row, count in zip(rows[1:], samples)])
                ulps = np.abs(merged - theirs.astype("f4")) / np.spacing(np.abs(rows).max(axis=0))
                worst[dtype] = max(worst[dtype], float(ulps.max()))
        print(f"{strategy}: largest difference {worst['f4']} ulp from Flower in f32, {worst['f8']} from it in f64")
        agreed &= worst["f8"] <= 1
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
