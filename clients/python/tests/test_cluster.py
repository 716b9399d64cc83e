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


def test_closing_a_writer_fills_its_archive_or_says_why_not(tmp_path):
    subprocess.run([sys.executable, "-m", "weightsync", "init", tmp_path / "mesh"], check=True, capture_output=True)
    reader, writer = (tmp_path / f"mesh/{role}.ticket" for role in ("reader", "writer"))
    archive = tmp_path / "archive"
    with weightsync.start(join_file=writer, archive=archive, listen=False) as trainer:
        trainer.publish("policy", {"weight": np.arange(3)}, expect=0)
    with weightsync.start(join_file=reader, archive=archive, listen=False) as server:
        target = {"weight": np.zeros(3, int)}
        with server.follow("policy", target) as follower:
            follower.wait_for(1)
        assert target["weight"].tolist() == [0, 1, 2]

    trainer = weightsync.start(join_file=writer, archive=archive, archive_timeout="1s", listen=False)
    trainer.publish("policy", {"weight": np.ones(3, int)})
    until(lambda: trainer.status()["archive"]["models"]["policy"]["lag"] == 0)
    archive.rename(tmp_path / "unmounted")
    archive.write_text("A file is in the way.")
    trainer.publish("policy", {"weight": np.full(3, 2)})
    with pytest.raises(weightsync.WeightSyncError, match="archive"):
        trainer.close()


def test_a_proxy_goes_to_the_daemon_in_a_variable_and_not_on_its_command_line():
    command = ["sh", "-c", 'shift 3; echo "$@" then "$WEIGHTSYNC_PROXY"', "-"]
    with pytest.raises(weightsync.NoDaemonError, match=r"did not start: --listen=\S+ then http://me:pw@proxy$"):
        weightsync.start(command=command, proxy="http://me:pw@proxy")
