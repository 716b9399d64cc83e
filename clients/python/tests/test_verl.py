import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import MAIN

import weightsync

pytest.importorskip("verl")

import torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs

import_external_libs("weightsync.verl")


def state(step):
    torch.manual_seed(0)
    tensors = {"q": torch.randn(300, 200), "k": torch.randn(7, 200), "count": torch.tensor(step)}
    tensors["q"][step] += 1
    return tensors


@pytest.fixture
def engines(mesh, remote, name):
    """Two actors, of which the second has no daemon, and two rollout workers on another node."""

    def new(folder, **options):
        options |= {"model": name, "dir": folder, "dtype": "bf16", "timeout": 60}
        return CheckpointEngineRegistry.new("weightsync", bucket_size=1 << 20, **options)

    return lambda: [new(mesh.dir, is_master=True), new(mesh.dir / "nowhere"), new(remote.dir), new(remote.dir)]


def meet(engines):
    topology = type(engines[0]).build_topology(2, 2, [each.prepare() for each in engines])
    for at, engine in enumerate(engines):
        engine.init_process_group(**{key: values[at % 2] for key, values in topology[at // 2].items()})


async def received(engine, step):
    return {name: tensor async for name, tensor in engine.receive_weights(global_steps=step)}


def update(engines, step, tensors):
    async def run():
        waiting = [asyncio.create_task(received(each, step)) for each in engines[2:]]
        await asyncio.sleep(0)
        streams = [iter(tensors.items()) for _ in range(2)]
        metrics = [await engine.send_weights(each, global_steps=step) for engine, each in zip(engines, streams)]
        assert [next(each, None) for each in streams] == [None, None]
        return metrics[0], await asyncio.gather(*waiting)

    meet(engines)
    metrics, results = asyncio.run(run())
    for engine in engines:
        engine.finalize()
    expected = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=0, check_device=False)
    return metrics


def test_workers_get_every_tensor_of_each_update_and_a_step_costs_its_change(engines, mesh, name):
    run = engines()
    sizes = [update(run, step, state(step))["weightsync/bytes"] for step in range(4)]
    assert max(sizes[1:]) < sizes[0] / 20
    resumed = engines()
    for step, tensors in [(1, state(1)), (2, state(9)), (None, state(10))]:
        update(resumed, step, tensors)
    assert [mesh.staleness(name, seq) for seq in range(1, 8)] == [3, 2, None, None, 2, 1, 0]


def test_a_worker_takes_no_version_of_another_run(engines, mesh, name):
    run = engines()
    meet(run)
    mesh.publish(name, state(5))
    with pytest.raises(weightsync.HeadMovedError, match="not this run's update"):
        asyncio.run(received(run[2], 0))


@pytest.mark.skipif(not os.environ.get("WEIGHTSYNC_TEST_RAY"), reason="slow: set WEIGHTSYNC_TEST_RAY=1")
def test_verls_own_manager_drives_it_in_ray(tmp_path):
    """In a network and a process space of its own, so that nothing leaves or outlives it."""
    # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    env = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "VERL_PLATFORM": "nvidia"}
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    script = [sys.executable, Path(__file__).with_name("verl_in_ray.py"), MAIN]
    command = [*alone, "sh", "-c", 'ip link set lo up && "$@"', "sh", *script]
    subprocess.run(command, env=os.environ | env, check=True, timeout=900)
