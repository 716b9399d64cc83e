import importlib
import multiprocessing
import os
import signal
import threading
from contextlib import closing
from unittest.mock import patch

import pytest
from ranks import Ranks, my, preload
from traffic import counted

import weightsync

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402

from weightsync._sharded import gather, link  # noqa: E402
from weightsync._tensors import torch as slots  # noqa: E402
from weightsync._tensors.dtensor import ShardSlot  # noqa: E402
from weightsync.transformers import WeightSyncCallback  # noqa: E402

IDS = torch.tensor([[1, 5, 9, 2, 7, 3, 11, 4]])
SIZES = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 46, "num_hidden_layers": 2, "num_attention_heads": 4}


if not multiprocessing.parent_process():
    preload()


@pytest.fixture(scope="module")
def pools():
    pools = {}
    yield pools
    for ranks in pools.values():
        ranks.stop()


@pytest.fixture
def connected(pools, name, tmp_path_factory):
    """The same ranks serve every test, until one of them is killed."""
    used = []

    def get(size, daemon):
        if size not in pools:
            pools[size] = Ranks(size, tmp_path_factory.mktemp("ranks"))
        used.append(size)
        pools[size].each(connect, daemon.folder, name)
        return pools[size]

    yield get
    for size in used:
        if pools[size].are_alive():
            pools[size].each(close)
        else:
            pools.pop(size).stop()


@pytest.fixture
def four(connected, owner):
    return connected(4, owner)


@pytest.fixture
def two(connected, learner):
    return connected(2, learner)


def bits(tensors):
    """Gathered, and in a form that compares bit for bit."""
    tensors = tensors if isinstance(tensors, dict) else tensors.state_dict()
    whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in tensors.items()}
    return {
        name: (each.dtype, tuple(each.shape), bytes(each.detach().reshape(-1).contiguous().view(torch.uint8).numpy()))
        for name, each in whole.items()
    }


def stored(mesh, name):
    with closing(mesh.updates(name)) as updates:
        return bits(next(updates)[1])


def llama(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)).to(dtype)


def mixtral(seed=0):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
    return transformers.MixtralForCausalLM(config)


# What the ranks run


def connect(folder, name, **options):
    """Only the first rank has a daemon."""
    my.mesh = weightsync.connect(folder if my.rank == 0 else folder / "nowhere", **options)
    my.name = name
    # Every other rank runs the code for devices.
    slots.HOST_DEVICE = None if my.rank % 2 else "cpu"


def close():
    my.mesh.close()


def devices(*shape):
    meshes = vars(my).setdefault("meshes", {})
    if shape not in meshes:
        meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    return meshes[shape]


def tensor_parallel(model, mesh):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    for layer in model.model.layers:
        plan = {name: ColwiseParallel() for name in columns}
        parallelize_module(
            layer, mesh, plan | {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        )


def build(how, make=llama, **options):
    model = my.weights = make(**options)
    size = dist.get_world_size()
    mesh = devices(2, 2) if how in ("hsdp", "fsdp+tp") else devices(size)
    if "tp" in how:
        tensor_parallel(model, mesh if how == "tp" else mesh["inner"])
    if how != "tp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["outer"] if how == "fsdp+tp" else mesh)
    my.optimizer = torch.optim.SGD(model.parameters(), lr=0.02, foreach=False)


def train():
    ids = IDS.roll(my.rank // 2)
    my.weights(ids, labels=ids).loss.backward()
    my.optimizer.step()
    my.optimizer.zero_grad()


def gathered(dtype=None):
    tensors = my.weights if isinstance(my.weights, dict) else my.weights.state_dict()
    return bits({name: each.to(dtype or each.dtype) for name, each in tensors.items()})


def call(method, **options):
    """Gives the result, or else what the error is."""
    try:
        return getattr(my.mesh, method)(my.name, my.weights, **options)
    except weightsync.WeightSyncError as error:
        return type(error), str(error)


def follow(**options):
    my.seen = []
    my.follower = my.mesh.follow(my.name, my.weights, on_version=lambda version: my.seen.append(version), **options)


def served():
    with my.follower.read(60) as version:
        return version, my.seen[-1], gathered()


def counting(function, *args, **options):
    """Gives the result, and how many bytes this rank sent to others."""
    move, sent = link.Link._move, []

    def counted(self, way, tensor, *rest):
        sent.append(tensor.nbytes if way == "send" else 0)
        move(self, way, tensor, *rest)

    link.Link._move = counted
    try:
        return function(*args, **options), sum(sent)
    finally:
        link.Link._move = move


def crossing(ranks, function, *args, **options):
    results = ranks.each(counting, function, *args, **options)
    assert all(result == results[0][0] for result, _ in results)
    return results[0][0], sum(sent for _, sent in results)


def test_four_ranks_train_a_llama_that_a_plain_and_a_tensor_parallel_follower_hold(four, two, remote, learner, name):
    four.each(build, "fsdp")
    two.each(build, "tp", seed=1, dtype=torch.bfloat16)
    two.each(follow)
    plain = llama(2, torch.bfloat16)
    follower = remote.follow(name, plain)
    for step in range(4):
        version = four.same(call, "publish", step=step, dtype="bf16", wait_for=1)
        expected = four.same(gathered, torch.bfloat16)
        assert (version.seq, version.step) == (step + 1, step)
        assert step == 0 or version.changed_elements > 0
        # The ack has come, so nothing is waited for.
        assert (follower.version, bits(plain)) == (version, expected)
        assert two.same(served) == (version, version, expected)
        four.each(train)
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(learner.flags[-1] / name)) == expected


@pytest.mark.parametrize("how", ["hsdp", "fsdp+tp"])
def test_a_trainer_on_two_dimensions_publishes_and_loads(four, mesh, name, how):
    four.each(build, how)
    for _ in range(2):
        four.each(train)
        version = four.same(call, "publish")
        expected = four.same(gathered)
        assert stored(mesh, name) == expected
    four.each(build, how, seed=1)
    assert four.same(call, "load") == version
    assert four.same(gathered) == expected


def forward():
    with torch.no_grad(), my.follower.read(60) as version:
        return version, my.weights(IDS).logits.tolist()


def test_a_follower_under_fsdp_computes_with_each_version(four, mesh, name):
    four.each(build, "fsdp", seed=9)
    four.each(follow)
    model = llama()
    for _ in range(3):
        model.model.embed_tokens.weight.data[5, :3] += 1
        version = mesh.publish(name, model, wait=True)
        assert four.same(forward) == (version, model(IDS).logits.tolist())


def test_experts_that_are_fused_in_memory_keep_their_names_on_disk(four, mesh, name):
    four.each(build, "fsdp", mixtral)
    four.same(call, "publish")
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in stored(mesh, name)
    plain = mixtral(1)
    mesh.load(name, plain)
    assert bits(plain) == four.same(gathered)
    four.each(follow)
    plain.model.layers[1].mlp.experts.gate_up_proj.data[1:, 40:50, 3] += 1
    mesh.publish(name, plain, wait=True)
    assert four.same(served)[2] == bits(plain)


def assorted(step):
    """Each step changes a few elements of most, all of one, and all of one rank's rows of another."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"rows": (13, 50), "columns": (9, 31), "both": (7, 5, 9), "strided": (27, 11), "few": (1, 40)}
    shapes |= {"copies": (5, 7), "outside": (30,), "dense": (10, 9), "plain": (6, 6), "long": (37, 3), "half": (21, 2)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors |= {"long": (tensors["long"] * 100).long(), "half": tensors["half"].bfloat16()}
    tensors |= {"flags": tensors["rows"] > 0, "scalar": torch.tensor(3.0), "nothing": torch.zeros(0, 4)}
    for _ in range(step):
        for tensor in tensors.values():
            flat = tensor.view(-1)
            places = torch.randperm(len(flat), generator=generator)[:3]
            flat[places] = ~flat[places] if flat.dtype == torch.bool else flat[places] + 1
        tensors["dense"] += 1
        tensors["rows"][12:] += 1
    # Neither is a change to one who compares floats.
    tensors["columns"].view(torch.int32)[0, :2] = torch.tensor([0x7FC00001 + step, -(step % 2) * 2**31])
    return tensors


def shard(step, turned=False):
    square, line = devices(2, 2), devices(4)
    if not hasattr(my, "pair"):
        my.pair = DeviceMesh("cpu", [1, 3])
    placed = {
        "rows": (line, [Shard(0)]),
        "columns": (line, [Shard(1)]),
        "both": (square, [Shard(2), Shard(0)]),
        "strided": (square, [_StridedShard(0, split_factor=2), Shard(0)]),
        "few": (line, [Shard(0)]),
        "copies": (square, [Replicate(), Shard(1)]),
        "dense": (square, [Shard(1), Shard(1)]),
        "long": (line, [Shard(1)]),
        "half": (square, [Shard(0), Replicate()]),
        "flags": (line, [Shard(1)]),
        "scalar": (line, [Replicate()]),
        "nothing": (line, [Shard(0)]),
        "outside": (my.pair, [Shard(0)]),
    }
    if turned:
        placed |= {"rows": placed["columns"], "columns": placed["strided"], "plain": placed["rows"]}
    my.weights = {
        name: distribute_tensor(each, *placed[name], src_data_rank=None) if name in placed else each
        for name, each in assorted(step).items()
    }
    my.weights["tied"] = my.weights["few"].detach()
    my.placed = placed


def holds_its_slices_of(step):
    """By torch's own account of which those are."""
    whole = assorted(step) | {"tied": assorted(step)["few"]}
    for name, each in my.weights.items():
        if isinstance(each, DTensor):
            right = distribute_tensor(whole[name], each.device_mesh, each.placements, src_data_rank=None).to_local()
            assert bits({name: each.to_local()}) == bits({name: right})
        else:
            assert bits({name: each}) == bits({name: whole[name]})


def spoil():
    """One element each: of a shard, and of one rank's copy of what others have too."""
    if my.rank == 3:
        my.weights["both"].to_local()[0, 0, 0] += 1
        my.weights["half"].to_local()[1, 1] += 1
        my.weights["flags"].to_local()[5, 5].logical_not_()


def test_every_kind_of_shard_goes_out_comes_back_bit_for_bit_and_is_mended(four, mesh, name):
    for step in range(3):
        four.each(shard, step)
        four.same(call, "publish", allow_non_finite=True)
        assert stored(mesh, name) == bits(assorted(step) | {"tied": assorted(step)["few"]})
    four.each(shard, 0, turned=True)
    four.each(follow)
    four.each(holds_its_slices_of, 2)
    four.each(spoil)
    tensors = assorted(3)
    mesh.publish(name, tensors | {"tied": tensors["few"]}, wait=True)
    four.each(holds_its_slices_of, 3)


WIDE = (1024, 512)
WIDE_BYTES = 2 * WIDE[0] * WIDE[1]


def wide(step=0, every=100):
    """Noise that bf16 rounds away is everywhere, and real change in one element of `every`."""
    tensor = torch.randn(WIDE, generator=torch.Generator().manual_seed(0)).bfloat16().float() * (1 + step * 1e-6)
    tensor.view(-1)[::every] *= 2**step
    return {"w": tensor}


def shard_wide(*args, **options):
    mesh = devices(dist.get_world_size())
    my.weights = {"w": distribute_tensor(wide(*args, **options)["w"], mesh, [Shard(1)], src_data_rank=None)}


def as_bf16(tensors):
    return bits({name: each.bfloat16() for name, each in tensors.items()})


def test_only_changes_cross_between_ranks_and_never_more_than_the_whole(four, mesh, name):
    def share(*args, **options):
        four.each(shard_wide, *args, **options)
        _, sent = crossing(four, call, "publish", dtype="bf16")
        assert stored(mesh, name) == as_bf16(wide(*args, **options))
        return sent / (WIDE_BYTES * 3 / 4)

    assert 1 < share(0) < 1.02
    assert share(1) < 0.05
    assert share(1) < 0.02
    assert 1 < share(2, every=1) < 1.02
    assert 1 < share(3, every=2) < 1.02
    # The ranks' own last version is no longer the head.
    mesh.publish(name, wide(5), dtype="bf16")
    assert 1 < share(3, every=2) < 1.02


def long(step):
    """Rows, shards and words fall across blocks and windows."""
    tensor = (torch.arange(3 * 367 * 1001) % 30011).short().view(3, 367, 1001)
    tensor.view(-1)[::101] += step
    return {key: (tensor + at).view(torch.bfloat16) for at, key in enumerate("abc")}


def shard_long(step, axes):
    tensors = zip(long(step).items(), axes)
    my.weights = {
        key: distribute_tensor(each, devices(4), [Shard(at)], src_data_rank=None) for (key, each), at in tensors
    }


def in_small_windows(method):
    with patch.object(gather, "WINDOW_BYTES", 2 << 20), counted() as traffic:
        call(method)
    return sum(traffic.uploads) + traffic.downloaded


def test_the_sums_of_shards_add_up_across_windows(four, mesh, name):
    for step in range(2):
        four.each(shard_long, step, (0, 1, 2))
        sent = four.each(in_small_windows, "publish")[0]
    assert sent < 3 * 2_204_202 / 25 and stored(mesh, name) == bits(long(1))
    four.each(shard_long, 5, (2, 0, 1))
    four.each(in_small_windows, "load")
    assert four.same(gathered) == bits(long(1))
    four.each(shard_long, 2, (2, 0, 1))
    assert four.each(in_small_windows, "publish")[0] < 3 * 2_204_202 / 25 and stored(mesh, name) == bits(long(2))


def shard_mixed(step):
    shard_wide(step)
    w = my.weights["w"]
    my.weights = {"half": w.half(), "upscale": w, "router": w.bfloat16().float()}


def test_casts_and_what_they_spare_stay_sparse(four, mesh, name):
    for step in range(3):
        four.each(shard_mixed, step)
        _, sent = crossing(four, call, "publish", dtype="bf16", keep_dtype=["rout*"])
    assert sent < WIDE_BYTES / 5
    w = wide(2)["w"]
    assert stored(mesh, name) == as_bf16({"half": w.half(), "upscale": w}) | bits({"router": w.bfloat16().float()})


def check_views():
    whole = torch.arange(3 * 6 * 5, dtype=torch.int32).view(3, 6, 5)
    for placements in ([Shard(0), Shard(2)], [_StridedShard(1, split_factor=2), Shard(1)]):
        slot = ShardSlot.of("w", distribute_tensor(whole, devices(2, 2), placements, src_data_rank=None))
        for view in (whole[1], whole[2, 1:5].T, whole[:, 3, 2:], whole[0, 0, 4], whole[1:2, :, 1]):
            seen = slot.view(tuple(view.shape), view.stride(), view.storage_offset())
            values = torch.zeros(view.numel(), dtype=torch.int32)
            if seen.region.size:
                values += torch.as_tensor(seen.read("I32", 0, view.numel()))
            dist.all_reduce(values)
            assert torch.equal(values, view.reshape(-1))
            count = torch.tensor(seen.region.size)
            dist.all_reduce(count)
            assert count == view.numel()
        with pytest.raises(weightsync.BadTensorError, match="reorders"):
            slot.view((18, 5), (5, 1), 0)


def test_a_view_of_a_sharded_tensor_has_the_right_shards_or_is_refused(four):
    four.each(check_views)


def wait_for(version):
    return my.follower.wait_for(version, 60)


def test_a_follower_is_sent_only_its_own_slices_and_then_their_changes(two, mesh, name):
    two.each(shard_wide, 7)
    mesh.publish(name, wide(), dtype="bf16", wait_for=1)
    assert 1 < crossing(two, follow)[1] / (WIDE_BYTES / 2) < 1.1
    two.start(counting, wait_for, 2)
    version = mesh.publish(name, wide(1), dtype="bf16", wait_for=1)
    assert sum(sent for _, sent in two.results()) / (WIDE_BYTES / 2) < 0.15
    assert two.same(served) == (version, version, bits({"w": wide(1)["w"].bfloat16().float()}))


def publish_as_the_head_moves():
    compare = gather.Sender.compare

    def moving(self, *args):
        if my.rank == 0:
            my.mesh.publish(my.name, wide(6), dtype="bf16")
        return compare(self, *args)

    moving.__name__, gather.Sender.compare = "compare", moving
    try:
        return call("publish", dtype="bf16")
    finally:
        gather.Sender.compare = compare


def test_changes_against_a_head_that_moves_meanwhile_are_sent_again_whole(four, mesh, name):
    four.each(shard_wide)
    four.same(call, "publish", dtype="bf16")
    assert four.same(publish_as_the_head_moves).seq == 3
    assert stored(mesh, name) == as_bf16(wide())


def nudge():
    my.weights["w"].to_local()[0, :4] += 1


def test_a_sharded_learner_contributes_its_changes(two, mesh, owner, name):
    base = mesh.publish(name, wide(), dtype="bf16", wait_for=1)
    owner.cli("round", name, "--quorum", "1")
    two.each(shard_wide, 3)
    assert two.same(call, "load") == base
    two.each(nudge)
    contribution, sent = crossing(two, call, "contribute", base=base, wait=True)
    assert contribution.status == "merged" and sent < WIDE_BYTES / 100
    assert stored(mesh, name) == two.same(gathered, torch.bfloat16)


def train_beside_publishing(steps):
    futures, expected = [], []
    for step in range(steps):
        train()
        futures.append(my.mesh.async_publish(my.name, my.weights, step=step, expect=7 if step == 2 else None))
        assert not futures[-1].cancel()
        expected.append(gathered())
    return [type(each.exception()) if each.exception() else each.result() for each in futures], expected


def test_async_publish_runs_beside_the_trainers_collectives(four, mesh, name):
    four.each(build, "fsdp")
    results, expected = four.same(train_beside_publishing, 5)
    assert results.pop(2) is weightsync.HeadMovedError
    assert [version.step for version in results] == [0, 1, 3, 4]
    model = llama(1)
    for version in results:
        mesh.load(name, model, at=version)
        assert bits(model) == expected[version.step]


def go_wrong(how):
    weights, method, options = dict(my.weights), "publish", {"step": 1}
    if my.rank == 2:
        local, mesh = weights["w"].to_local(), weights["w"].device_mesh
        weights |= {
            "extra": {"v": torch.ones(1)},
            "dtype": {"w": weights["w"].half()},
            "local": {"v": "text"},
            "partial": {"w": DTensor.from_local(local, mesh, [Partial()])},
            "placement": {"w": distribute_tensor(wide()["w"], mesh, [Shard(0)], src_data_rank=None)},
            "nan": {"w": weights["w"] * torch.nan},
        }.get(how, {})
        options = {"step": 2} if how == "step" else {} if how == "call" else options
        method = "load" if how == "call" else method
    try:
        getattr(my.mesh, method)(my.name, weights, **options)
    except weightsync.WeightSyncError as error:
        return type(error), str(error)


def test_whatever_goes_wrong_on_one_rank_is_the_same_error_on_all(four, mesh, name):
    four.each(shard_wide)
    four.same(call, "publish")
    for how, kind, text in [
        ("step", weightsync.BadArgumentError, "Ranks 0 and 2 disagree on `step`"),
        ("call", weightsync.BadArgumentError, "disagree on the call"),
        ("extra", weightsync.LayoutMismatchError, "disagree on the name, dtype, shape or tie of 'v'"),
        ("dtype", weightsync.LayoutMismatchError, "tie of 'w'"),
        ("local", weightsync.BadTensorError, "On rank 2: 'v' is a str"),
        ("partial", weightsync.BadTensorError, "On rank 2: Tensor 'w' is placed as Partial"),
        ("placement", weightsync.LayoutMismatchError, "overlap or leave gaps"),
        ("nan", weightsync.NonFiniteError, "NaN"),
    ]:
        got, message = four.same(go_wrong, how)
        assert got is kind and text in message
    four.each(shard_wide, 1)
    assert four.same(call, "publish").seq == 2
    assert stored(mesh, name) == bits(wide(1))


def test_a_daemon_that_is_down_or_refuses_is_the_same_error_on_all_and_a_follower_outlasts_it(
    four, learner, new_daemon, name
):
    four.each(shard_wide)
    four.each(connect, learner.folder, name)
    assert four.same(call, "publish")[0] is weightsync.ForbiddenError
    assert four.same(call, "load", timeout=0)[0] is weightsync.NotFoundError
    daemon = new_daemon().start()
    four.each(connect, daemon.folder, name, timeout=0.1)
    four.same(call, "publish")
    four.each(follow)
    daemon.kill()
    for method in ("publish", "async_publish", "load", "follow"):
        assert four.same(call, method)[0] is weightsync.NoDaemonError
    with weightsync.connect(daemon.launch().folder, timeout=60) as mesh:
        version = mesh.publish(name, wide(1))
    assert four.same(wait_for, version) == version
    assert four.same(gathered) == bits(wide(1))


def publish_with_one_late(late):
    result = None if my.rank == late else call("publish")
    dist.barrier()
    return call("publish") if my.rank == late else result


def test_a_rank_that_comes_too_late_fails_with_the_rest_and_later_calls_work(four, owner, name):
    four.each(shard_wide)
    four.same(call, "publish")
    four.each(connect, owner.folder, name, rank_timeout=0.3)
    assert four.same(publish_with_one_late, 3)[0] is weightsync.RankLostError
    four.each(connect, owner.folder, name)
    assert four.same(call, "publish").seq == 2


def publish_within_a_pair(folder):
    """torch's fake backend moves nothing, so like NCCL it cannot carry what is in host memory."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    group, _ = dist.new_subgroups(2, backend="fake")
    weights = {"w": distribute_tensor(wide(my.rank // 2)["w"], devices(2, 2)["inner"], [Shard(0)], src_data_rank=None)}
    with weightsync.connect(folder if my.rank % 2 == 0 else folder / "nowhere", group=group) as mesh:
        mesh.publish(f"{my.name}{my.rank // 2}", iter(weights.items()))


def test_groups_publish_by_themselves_whatever_their_backend(four, owner, mesh, name):
    four.each(publish_within_a_pair, owner.folder)
    assert [stored(mesh, f"{name}{group}") for group in range(2)] == [bits(wide()), bits(wide(1))]


def serve_until(seq):
    """Each read has a collective in it, and the ranks come to it at different times."""
    seen = set()
    while seq not in seen:
        with my.follower.read(60) as version:
            values = my.weights["w"].full_tensor()[:, 0].unique().tolist()
            assert values == [version.seq]
            seen.add(version.seq)
        threading.Event().wait(0.003 * my.rank)
    return seen


def shard_column():
    my.weights = {"w": distribute_tensor(torch.zeros(8, 9), devices(4), [Shard(0)], src_data_rank=None)}


def column(value):
    tensor = torch.zeros(8, 9)
    tensor[:, 0] = value
    return {"w": tensor}


def test_readers_that_wait_for_each_other_see_one_version(four, mesh, name):
    first = mesh.publish(name, column(1))
    four.each(shard_column)
    four.each(follow)
    four.start(serve_until, 8)
    for seq in range(2, 9):
        last = mesh.publish(name, column(seq), wait=True, timeout=60)
    seen = four.results()
    assert seen == [seen[0]] * 4
    assert four.same(wait_for, first) == last


def hold_a_read(rank):
    if my.rank == rank:
        my.read = my.follower.read()
        my.read.__enter__()


def end_the_read(rank):
    if my.rank == rank:
        my.read.__exit__(None, None, None)


def why_not(version):
    with pytest.raises(weightsync.WeightSyncError) as caught:
        my.follower.wait_for(version, 60)
    return type(caught.value), my.follower.version.seq


def stop_following(rank):
    if my.rank == rank:
        my.follower.close()


def test_no_rank_switches_or_acks_before_all_can(four, mesh, name):
    mesh.publish(name, column(1))
    four.each(shard_column)
    four.each(follow)
    four.each(hold_a_read, 3)
    with pytest.raises(weightsync.WaitTimeoutError):
        mesh.publish(name, column(2), wait=True, timeout=0.3)
    assert four.same(wait_for, 1).seq == 1
    four.each(end_the_read, 3)
    assert four.same(wait_for, 2).seq == 2
    mesh.publish(name, {"w": torch.zeros(8, 8)}, new_layout=True)
    assert four.same(why_not, 3) == (weightsync.LayoutMismatchError, 2)
    version = mesh.publish(name, column(4), new_layout=True, wait=True)
    assert four.same(served) == (version, version, bits(column(4)))
    four.each(stop_following, 2)
    assert four.same(why_not, 5) == (weightsync.StoppedError, 4)


def follow_with_a_fault(rank):
    def on_version(version):
        my.seen.append(version)
        if version.seq == 3 and my.rank == rank:
            raise RuntimeError("on one rank")

    my.seen = []
    my.follower = my.mesh.follow(my.name, my.weights, on_version=on_version)


def test_ranks_go_back_with_a_channel_share_a_failure_and_outlast_a_deletion(connected, new_daemon, name):
    daemon = new_daemon("--channel", "stable").start()
    four = connected(4, daemon)
    four.each(shard_column)
    four.each(follow_with_a_fault, 1)
    with weightsync.connect(daemon.folder) as mesh:
        versions = [mesh.publish(name, column(step)) for step in (1, 2, 3)]

        def promote(version, step):
            promoted = mesh.promote(name, "stable", at=version, wait=True, timeout=60)
            assert four.same(wait_for, promoted) == version
            assert four.same(served) == (version, version, bits(column(step)))

        promote(versions[1], 2)
        promote(versions[0], 1)
        assert four.same(why_not, mesh.promote(name, "stable")) == (weightsync.NotServingError, 3)
        promote(versions[0], 1)
        mesh.delete(name)
        promote(mesh.publish(name, column(4)), 4)


def train_with_the_callback(folder):
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(fsdp_size=2)
    my.weights = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    callback = WeightSyncCallback(my.name, every=2, mesh=my.mesh, dtype="bf16")
    data = [{"input_ids": IDS[0].roll(shift), "labels": IDS[0].roll(shift)} for shift in range(8)]
    settings = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, max_steps=3, per_device_train_batch_size=1, **settings)
    transformers.Trainer(my.weights, arguments, train_dataset=data, callbacks=[callback]).train()
    assert all(isinstance(each, DTensor) for each in my.weights.state_dict().values())
    return callback.version


def test_a_trainer_under_fsdp2_publishes_through_the_callback(two, owner, mesh, name, tmp_path):
    llama().save_pretrained(tmp_path)
    two.each(connect, owner.folder, name)
    assert two.same(train_with_the_callback, tmp_path).step == 3
    assert [version["step"] for version in owner.cli("log", name)["versions"]] == [3, 2, 0]
    assert stored(mesh, name) == two.same(gathered, torch.bfloat16)


def adapted(seed):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base = llama(0)
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config)


def shard_adapted():
    my.weights = fully_shard(adapted(0), mesh=devices(4))


def gathered_adapter():
    return bits(peft.get_peft_model_state_dict(my.weights))


def test_of_a_peft_model_only_the_adapter_goes_either_way(four, mesh, name):
    four.each(shard_adapted)
    assert "adapter_config.json" in four.same(call, "publish").files
    assert stored(mesh, name) == four.same(gathered_adapter)
    four.each(follow)
    other = adapted(1)
    mesh.publish(name, other, wait=True)
    assert four.same(gathered_adapter) == bits(peft.get_peft_model_state_dict(other))


def follow_into_a_copy():
    my.follower = my.mesh.follow(my.name, {name: each.clone() for name, each in my.weights.state_dict().items()})


def publish_and_die(victim):
    """It dies with the upload under way, when it is asked for its last piece."""
    give = gather.Sender.give

    def dying(self, windows):
        if my.rank == victim and windows[-1].name == "model.norm.weight":
            os.kill(os.getpid(), signal.SIGKILL)
        return give(self, windows)

    dying.__name__, gather.Sender.give = "give", dying
    return call("publish")


@pytest.mark.parametrize(("size", "victim"), [(4, 2), (2, 0)])
def test_a_killed_rank_publishes_nothing(connected, owner, mesh, name, size, victim):
    doomed = connected(size, owner)
    doomed.each(build, "fsdp")
    version, expected = doomed.same(call, "publish"), doomed.same(gathered)
    doomed.each(follow_into_a_copy)
    doomed.each(train)
    errors = doomed.each(publish_and_die, victim)
    assert errors.pop(victim) is None
    assert errors == [errors[0]] * (size - 1) and errors[0][0] is weightsync.RankLostError
    del doomed.pipes[victim]
    assert doomed.same(why_not, 2) == (weightsync.RankLostError, 1)
    assert stored(mesh, name) == expected
    assert mesh.publish(name, llama(), expect=version).seq == 2
