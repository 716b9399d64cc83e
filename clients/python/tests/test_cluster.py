import subprocess
import sys

import numpy as np
import pytest
from test_serving import until

import weightsync


def test_holders_of_tickets_start_in_any_order_and_a_temporary_one_is_forgotten(tmp_path, free_port):
    subprocess.run([sys.executable, "-m", "weightsync", "init", tmp_path / "mesh"], check=True, capture_output=True)
    place = f"127.0.0.1:{free_port}"
    reader, writer = (tmp_path / f"mesh/{role}.ticket" for role in ("reader", "writer"))
    with weightsync.start(join=reader.read_text(), via=place, listen=place) as server:
        assert server.status()["alone"]
        for step, joining in enumerate(({"join": writer.read_text()}, {"join_file": writer}), 1):
            with weightsync.start(**joining, via=[place], listen=False) as trainer:
                assert trainer.publish("policy", {"weight": np.full(3, step)}, wait_for=1).seq == step
                assert len(server.status()["peers"]) == 1
            until(lambda: not server.status()["peers"])


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({}, "--listen=127.0.0.1:0"),
        ({"join": "T", "ephemeral": False}, "--listen=127.0.0.1:0"),
        ({"join": "T", "via": ["a:1", "b:2"]}, "--via=a:1 --via=b:2 --ephemeral"),
        ({"join": "T", "via": "a:1", "dir": "kept"}, "--via=a:1"),
        ({"join": "T", "dir": "kept", "ephemeral": True}, "--listen=127.0.0.1:0 --ephemeral"),
    ],
)
def test_what_start_takes_by_default(given, flags):
    with pytest.raises(weightsync.NoDaemonError, match=f"did not start: {flags}$"):
        weightsync.start(command=["sh", "-c", 'shift 3; echo "$@"', "-"], **given)
