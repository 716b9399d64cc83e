import multiprocessing

import pytest
from ranks import Ranks, my, preload

import weightsync

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from test_fp8 import bits, build, stored  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard  # noqa: E402
from torch.distributed.tensor import Shard, distribute_tensor  # noqa: E402

from weightsync._tensors import torch as slots  # noqa: E402

if not multiprocessing.parent_process():
    preload()


@pytest.fixture(scope="module")
def ranks(owner, tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory.mktemp("ranks"))
    try:
        ranks.each(connect, owner.folder)
        yield ranks
    finally:
        ranks.stop()


def connect(folder):
    my.mesh = weightsync.connect(folder if my.rank == 0 else folder / "nowhere")
    my.devices = init_device_mesh("cpu", (2,))
    if my.rank:
        slots.HOST_DEVICE = None


def moe(step):
    model = build("Mixtral", hidden_size=256, num_key_value_heads=2, num_local_experts=2, num_hidden_layers=1)
    for each in model.parameters():
        each.data.view(-1)[::97] *= 1 + step / 10
    return model


def publish_moe(name, step):
    model = fully_shard(moe(step), mesh=my.devices)
    return my.mesh.async_publish(name, model, quantize="fp8").result()


def publish_matrix(name, shape, axis, **options):
    torch.manual_seed(0)
    weights = {"up.weight": distribute_tensor(torch.randn(shape), my.devices, [Shard(axis)])}
    try:
        return my.mesh.publish(name, weights, **options)
    except weightsync.WeightSyncError as error:
        return error.code, str(error)


def test_shards_are_quantised_as_the_whole_would_be_or_refused_by_name(ranks, mesh, name):
    for step in range(2):
        version = ranks.same(publish_moe, name, step)
        mesh.publish(f"{name}-whole", moe(step), quantize="fp8")
        assert bits(stored(mesh, name)) == bits(stored(mesh, f"{name}-whole"))
    assert version.bytes < version.model_bytes / 10

    columns = ranks.same(publish_matrix, name, (128, 512), 1, quantize="fp8", new_layout=True, files={})
    torch.manual_seed(0)
    assert (
        mesh.publish(f"{name}-one", {"up.weight": torch.randn(128, 512)}, quantize="fp8").checksum == columns.checksum
    )
    code, message = ranks.same(publish_matrix, name, (128, 512), 0, quantize="fp8")
    assert (code, "'up.weight', which is [128, 512], cut through" in message) == ("bad_tensor", True)


def layers(width):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(128, each, bias=False) for each in (128, 256, width)))


def publish_flat(name, width, use_orig_params):
    model = FullyShardedDataParallel(layers(width), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    try:
        return my.mesh.publish(name, model, quantize="fp8").checksum
    except weightsync.BadTensorError as error:
        return str(error)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flat_shards_must_end_with_a_row_of_blocks(ranks, mesh, name, use_orig_params):
    assert "'1.weight', which is [256, 128]" in ranks.same(publish_flat, name, 256, use_orig_params)
    whole = mesh.publish(f"{name}-whole", layers(128), quantize="fp8")
    assert ranks.same(publish_flat, name, 128, use_orig_params) == whole.checksum


def follow(name):
    my.weights = {"up.weight": distribute_tensor(torch.zeros(4, 2), my.devices, [Shard(0)])}
    my.follower = my.mesh.follow(name, my.weights)


def enter():
    my.reading = my.follower.read(max_lag=0)
    return my.reading.__enter__().seq


def hear_of(lag):
    while my.follower.lag != lag:
        my.follower._daemon.closed.wait(0.01)


def leave_and_read():
    my.reading.__exit__(None, None, None)
    with my.follower.read(max_lag=0) as version:
        return version.seq, my.weights["up.weight"].full_tensor().sum().item(), my.follower.lag


def test_ranks_are_held_together_and_read_together(ranks, mesh, name):
    first = ranks.same(publish_matrix, name, (4, 2), 0)
    ranks.each(follow, name)
    assert ranks.same(enter) == 1
    assert ranks.same(publish_matrix, name, (4, 2), 0, max_lag=1, resumes=first).resumes == first
    assert ranks.same(publish_matrix, name, (4, 2), 0, max_lag=1, timeout=0.3)[0] == "timeout"
    mesh.publish(name, {"up.weight": torch.ones(4, 2)})
    ranks.each(hear_of, 3)
    assert ranks.same(leave_and_read) == (4, 8, 0)
