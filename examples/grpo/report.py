"""Prints each version of "policy": its step, its staleness, and how many samples each worker's log says it made."""

import sys
from collections import Counter
from pathlib import Path

import weightsync

mesh = weightsync.connect()
samples = {path.stem: Counter(map(int, path.read_text().split())) for path in map(Path, sys.argv[1:])}
print(*(f"{each:>10}" for each in ("version", "step", "bytes", "staleness", *samples)))
for version in reversed(mesh.log("policy", limit=10000)):
    row = [version.seq, version.step, version.bytes, mesh.staleness("policy", version)]
    print(*(f"{each!s:>10}" for each in row + [its[version.seq] for its in samples.values()]))
