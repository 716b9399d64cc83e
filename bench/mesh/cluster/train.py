"""Stands in for a trainer. It publishes when it starts, and then for each line of options, in JSON, on its input."""

import hashlib
import itertools
import json
import signal
import sys

import numpy as np

import weightsync

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
random = np.random.default_rng()
weight = random.standard_normal(2**18, np.float32)
mesh = weightsync.connect()
for line in itertools.chain(['{"wait_for": 1}'], sys.stdin):
    weight[random.integers(weight.size, size=1000)] += 1
    result: dict[str, object] = {"digest": hashlib.sha256(weight).hexdigest()}
    try:
        version = mesh.publish("policy", {"weight": weight}, **json.loads(line))
        result |= {"seq": version.seq, "acks": len(version.acks)}
    except weightsync.WeightSyncError as error:
        result |= {"error": f"{error.code}: {error}"}
    print(json.dumps(result), flush=True)
