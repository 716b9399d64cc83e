"""verl's manager and rollout worker, in Ray. The trainer and the inference server need GPUs, and are stood in for."""

import sys
import tempfile
from unittest.mock import AsyncMock

import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

import weightsync


def state(step):
    return {"w": torch.arange(1000.0).index_fill(0, torch.tensor(step), -1), "b": torch.ones(3)}


class Actor(Worker):
    def __init__(self, config):
        super().__init__()
        import_external_libs(config.custom_backend_module)
        options = {"is_master": self.rank == 0, "bucket_size": 1, **config.engine_kwargs[config.backend]}
        self.engine = CheckpointEngineRegistry.new(config.backend, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        return await self.engine.send_weights(iter(state(global_steps).items()), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **options):
        return getattr(self.engine, method)(*args, **options)


class Server:
    """It reports through a mesh that Ray has pickled."""

    def __init__(self, mesh):
        self.mesh = mesh

    async def update_weights(self, weights, global_steps, wire_format):
        self.mesh.publish("served", {name: tensor async for name, tensor in weights}, step=global_steps)


def config_for(mesh):
    options = {"weightsync": {"dir": str(mesh.dir)}}
    return CheckpointEngineConfig(backend="weightsync", custom_backend_module="weightsync.verl", engine_kwargs=options)


def group(size, kind, *args):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), *args))


def replica(mesh, reports):
    rollout = RolloutConfig(name="vllm", checkpoint_engine=config_for(mesh))
    return AsyncMock(workers=group(1, CheckpointEngineWorker, rollout, None, Server(reports)).workers)


command = ["node", sys.argv[1]]
with (
    weightsync.start(command=command) as trainer,
    weightsync.start(command=command, join=trainer.invite()) as rollout,
    tempfile.TemporaryDirectory() as scratch,
):
    ray.init("local", num_cpus=6, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, _temp_dir=scratch)
    manager = CheckpointEngineManager(config_for(trainer), group(2, Actor, config_for(trainer)), [])
    for step in range(3):
        if step != 1:
            manager.add_replicas([replica(rollout, trainer)])
        assert manager.update_weights(step)["weightsync/seq"] == step + 1
    assert [version.step for version in trainer.log("served")] == [2, 2, 1, 0]
    for version in trainer.log("served"):
        trainer.load("served", served := state(0), at=version)
        torch.testing.assert_close(served, state(version.step), rtol=0, atol=0)
    ray.shutdown()
