import io
import threading

import pytest
from traffic import counted

import weightsync

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(params=["cpu", "cpu as a device", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    """The second runs the code for devices."""
    if request.param == "cpu as a device":
        monkeypatch.setattr("weightsync._tensors.torch.HOST_DEVICE", None)
    return request.param.split()[0]


def network(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(500, 32),
            "conv": nn.Conv2d(16, 16, 3),
            "norm": nn.BatchNorm1d(32),
            "head": nn.Linear(32, 500, bias=False),
        }
    )
    model["head"].weight = model["embed"].weight
    model.register_buffer("mask", torch.rand(9) < 0.5)
    model.register_buffer("scratch", torch.rand(3), persistent=False)
    return model


def step(model):
    """Sparse in the weights, and dense in the buffers."""
    with torch.no_grad():
        model["norm"](torch.randn(4, 32).to(model["norm"].weight))
        model["embed"].weight[torch.randint(500, (3,))] += 0.5
        model["conv"].weight[3, 5, 1, 2] += 0.5


def cast(state, dtype):
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in state.items()}


def bits(state):
    return {
        name: (tensor.dtype, tensor.shape, tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in state.items()
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_a_module_follows_in_place_in_its_own_dtype(mesh, remote, name, dtype, device):
    trainer = network(0).to(device)
    model = network(1).to(device, dtype, memory_format=torch.channels_last)
    assert not model["conv"].weight.is_contiguous()
    places = [parameter.data_ptr() for parameter in model.parameters()]
    follower = remote.follow(name, model)
    for _ in range(3):
        step(trainer)
        follower.wait_for(mesh.publish(name, trainer.state_dict(), dtype="bf16"), timeout=30)
        with follower.read():
            assert bits(model.state_dict()) == bits(cast(cast(trainer.state_dict(), torch.bfloat16), dtype))
    assert [parameter.data_ptr() for parameter in model.parameters()] == places
    assert model["head"].weight is model["embed"].weight
    assert all(parameter.requires_grad and parameter.is_leaf for parameter in model.parameters())


def test_every_dtype_keeps_its_bits(mesh, name, device):
    torch.manual_seed(0)
    names = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e5m2fnuz"
    sent = {each: torch.randint(256, (8000,), dtype=torch.uint8).view(getattr(torch, each)) for each in names.split()}
    got = {each: torch.empty_like(tensor, device=device) for each, tensor in sent.items()}
    odd = {"empty": torch.zeros(0, 2), "empty too": torch.zeros(0, 2), "scalar": torch.tensor(-0.0).bfloat16()}
    got |= {each: torch.ones_like(tensor, device=device) for each, tensor in odd.items()}
    mesh.publish(name, sent | odd)
    mesh.follow(name, got)
    for tensor in sent.values():
        tensor.view(torch.uint8)[16:32] = 0xFF
    mesh.publish(name, sent | odd, wait=True, timeout=30, allow_non_finite=True)
    assert bits(got) == bits(sent | odd)
    assert bits(next(mesh.updates(name))[1]) == bits(sent | odd)


def test_a_module_that_was_made_in_inference_mode_or_converted_later(mesh, name, device):
    trainer, converted = network(0).to(device), network(1).to(device)
    with torch.inference_mode():
        frozen = network(2).to(device)
        mesh.publish(name, trainer)
    mesh.follow(name, frozen)
    with mesh.follow(name, converted).read():
        converted.double()
    step(trainer)
    mesh.publish(name, trainer, wait=True, timeout=30)
    assert bits(frozen.state_dict()) == bits(trainer.state_dict())
    assert bits(converted.state_dict()) == bits(cast(trainer.state_dict(), torch.float64))


@pytest.mark.parametrize(("baseline", "dtype"), [("host", torch.float32), ("device", torch.bfloat16)])
def test_a_module_goes_by_patches_and_a_nearby_step_that_is_loaded_into_it_is_mended(
    owner, name, device, baseline, dtype, caplog
):
    trainer, model = network(0).to(device), network(1).to(device, dtype)
    with weightsync.connect(owner.folder, baseline=baseline) as mesh:
        size = mesh.publish(name, trainer, dtype="bf16").model_bytes
        mesh.follow(name, model)
        for is_spoilt in (False, True):
            if is_spoilt:
                # In f32 it differs from the version by less than bf16 can tell.
                nearby = {key: tensor.clone() for key, tensor in model.state_dict().items()}
                nearby["conv.bias"][3] *= 1 + torch.finfo(dtype).eps
                model.load_state_dict(nearby)
            step(trainer)
            with counted() as traffic:
                mesh.async_publish(name, trainer, dtype="bf16", wait=True).result(60)
            assert bits(model.state_dict()) == bits(cast(cast(trainer.state_dict(), torch.bfloat16), dtype))
            assert sum(traffic.uploads) < size / 10 and traffic.downloaded < size / 4
            assert ("'conv.bias' did not hold" in caplog.text) == is_spoilt


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_follower_leaves_the_device_alone_until_it_has_the_lock(mesh, name, monkeypatch, dtype):
    monkeypatch.setattr("weightsync._tensors.torch.HOST_DEVICE", None)
    trainer, model, waits, used = network(0), network(1).to(dtype), threading.Event(), []
    mesh.publish(name, trainer, dtype="bf16")
    follower = mesh.follow(name, model)
    memory = {tensor.data_ptr() for tensor in model.state_dict().values()}

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            is_ours = any(torch.is_tensor(each) and each.data_ptr() in memory for each in args)
            if is_ours and not operation.is_view:
                used.append(operation)
            return operation(*args, **kwargs or {})

    def take(take=follower._take):
        with Watch():
            return take()

    write = follower._lock.write
    monkeypatch.setattr(follower, "_take", take)
    monkeypatch.setattr(follower._lock, "write", lambda check: waits.set() or write(check))
    monkeypatch.setattr("weightsync._tensors.torch.synchronize", used.append)
    with follower.read():
        step(trainer)
        version = mesh.publish(name, trainer, dtype="bf16")
        assert waits.wait(30) and not used
    assert follower.wait_for(version, 30) and torch.ops.aten.index_put_.default in used


def test_updates_feeds_load_state_dict(mesh, name):
    trainer, model = network(0), network(1).bfloat16()
    updates = mesh.updates(name)
    for expected in (set(trainer.state_dict()), {"embed.weight", "head.weight", "conv.weight"}):
        mesh.publish(name, trainer, dtype=torch.bfloat16)
        _, changed = next(updates)
        assert expected <= set(changed)
        model.load_state_dict(changed, strict=False)
        assert bits(model.state_dict()) == bits(cast(trainer.state_dict(), torch.bfloat16))
        step(trainer)
    assert "conv.bias" not in changed


def test_an_f32_learner_contributes_to_a_model_of_mixed_dtypes(owner, mesh, remote, name):
    start, model = network(0).bfloat16(), network(1)
    start["norm"].float()
    mesh.publish(name, start)
    owner.cli("round", name, "--quorum", "1", "--exclude", "norm.running_*")
    base = remote.load(name, model)
    step(model)
    trained = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    remote.contribute(name, model.state_dict(), base=base, samples=640, wait=True, timeout=60)
    assert remote.load(name, model, keep_local=True).seq == 2
    assert torch.equal(model["norm"].running_mean, trained["norm.running_mean"])
    # Each element rounds to one of the two bf16 values around it.
    assert torch.allclose(model["head"].weight, trained["head.weight"], rtol=2**-7, atol=0)
    assert torch.equal(model["norm"].weight, trained["norm.weight"])


def test_tensors_that_cannot_be_written_in_place_are_refused(mesh, name):
    mesh.publish(name, nn.Linear(2, 2))
    copying = nn.Linear(2, 2)
    copying._register_state_dict_hook(lambda module, state, *_: {key: value.clone() for key, value in state.items()})
    for target, text in [
        (copying, "gives a copy"),
        (nn.Linear(2, 2, device="meta"), "no memory"),
        (nn.LazyLinear(2), "no memory"),
        ({"weight": torch.eye(2).to_sparse()}, "sparse"),
        ({"weight": torch.zeros(1).expand(2, 2), "bias": torch.zeros(2)}, "in place"),
    ]:
        with pytest.raises(weightsync.BadTensorError, match=text):
            mesh.follow(name, target)


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e5, torch.float16), (1000, torch.float8_e4m3fn), (-torch.inf, torch.float8_e4m3fn)]
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(mesh, name, value, dtype):
    sent = {"a": torch.ones(100, dtype=torch.bfloat16), "b": torch.ones(100, dtype=torch.bfloat16)}
    got = cast(sent, dtype)
    mesh.publish(name, sent)
    follower = mesh.follow(name, got)
    sent["a"][0], sent["b"][7] = 2, value
    with pytest.raises(weightsync.WeightSyncError, match="cannot hold") as refusal:
        follower.wait_for(mesh.publish(name, sent, allow_non_finite=True), timeout=30)
    assert refusal.value.code == "lossy_write"
    with follower.read() as version:
        assert version.seq == 1 and got["a"][0].item() == got["b"][7].item() == 1
    sent["b"][7] = 450
    assert follower.wait_for(mesh.publish(name, sent), timeout=30).seq == 3


def test_one_autocast_around_the_serving_loop(mesh, name):
    served, x = nn.Linear(8, 8), torch.randn(2, 8)
    trainers = [nn.Linear(8, 8) for _ in range(3)]
    with torch.autocast("cpu"):
        expected = [trainer(x) for trainer in trainers]
    follower = mesh.follow(name, served)
    with torch.autocast("cpu"):
        for trainer, output in zip(trainers, expected, strict=True):
            follower.wait_for(mesh.publish(name, trainer), timeout=30)
            with follower.read():
                assert torch.equal(served(x), output)
        mesh.load(name, served, at=1)
        assert torch.equal(served(x), expected[0])


WIPES = {
    "in place": lambda model: [parameter.data.zero_() for parameter in model.parameters()],
    "new data": lambda model: setattr(model["conv"].bias, "data", torch.zeros(16)),
    "new parameters": lambda model: model.load_state_dict(network(5).state_dict(), assign=True),
}


@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize("wipe", WIPES)
def test_memory_that_was_replaced_is_loaded_again(mesh, name, wipe, updated):
    trainer, model = network(0), network(1)
    mesh.publish(name, trainer)
    follower = mesh.follow(name, model)
    WIPES[wipe](model)
    if updated:
        step(trainer)
        mesh.publish(name, trainer, wait=True, timeout=30)
        assert bits(model.state_dict()) == bits(trainer.state_dict())
    with follower.read():
        assert bits(model.state_dict()) == bits(trainer.state_dict())
    follower.close()
    WIPES[wipe](model)
    with pytest.raises(weightsync.StoppedError, match="were replaced"), follower.read():
        pass


def test_a_version_that_came_while_the_module_slept_is_there_when_it_wakes(mesh, name):
    trainer, model = nn.Linear(8, 8), nn.Linear(8, 8)
    mesh.publish(name, trainer)
    follower = mesh.follow(name, model)
    model.to("meta")
    trainer.reset_parameters()
    with pytest.raises(weightsync.BadTensorError, match="no memory"):
        follower.wait_for(mesh.publish(name, trainer), timeout=30)
    model.to_empty(device="cpu").reset_parameters()
    with follower.read() as version:
        assert version.seq == 2 and bits(model.state_dict()) == bits(trainer.state_dict())


@pytest.mark.parametrize("state", [None, io.BytesIO(b"x"), {"fp8": True}])
def test_extra_state_is_skipped_by_modules_dicts_and_files_alike(owner, mesh, name, state, tmp_path):
    class Layer(nn.Linear):
        def get_extra_state(self):
            return state

    trainer, served = nn.Sequential(Layer(4, 4)), nn.Sequential(Layer(4, 4))
    torch.save(trainer.state_dict(), tmp_path / "model.pt")
    checksum = owner.cli("publish", name, tmp_path / "model.pt")["checksum"]
    assert mesh.publish(name, trainer).checksum == checksum
    with pytest.warns(weightsync.WeightSyncWarning, match="_extra_state"):
        assert mesh.publish(name, trainer.state_dict()).checksum == checksum
    mesh.load(name, served.state_dict())
    assert torch.equal(served[0].weight, trainer[0].weight)


@pytest.mark.parametrize("keep", [(), ["*.router.*"]])
def test_a_cast_spares_narrow_floats_their_scales_and_what_is_chosen(mesh, name, keep):
    spared = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.tensor([1.001])}
    router = {"b.router.bias": torch.tensor([7.001, 7.004])}
    mesh.publish(name, spared | router, dtype="bf16", keep_dtype=keep)
    assert bits(next(mesh.updates(name))[1]) == bits(spared | (router if keep else cast(router, torch.bfloat16)))


def test_async_publish_has_its_own_copy_of_tensors_of_many_chunks(mesh, name, device):
    weight = torch.randn(3 * 2**20 + 5, device=device)
    sent = []
    for _ in range(3):
        sent.append((mesh.async_publish(name, {"w": weight}, dtype="bf16"), weight.bfloat16()))
        weight += 1
    for future, expected in sent:
        got = {"w": torch.empty_like(expected)}
        mesh.load(name, got, at=future.result(60))
        assert torch.equal(got["w"], expected)


def test_publishing_and_following_leave_memory_resizable_and_tell_autograd(mesh, name):
    sent, got = {"w": torch.randn(1000)}, {"w": torch.zeros(1000)}
    mesh.publish(name, sent)
    with mesh.follow(name, got) as follower:
        writes = got["w"]._version
        sent["w"][3] += 1
        follower.wait_for(mesh.publish(name, sent), timeout=30)
    assert torch.equal(got["w"], sent["w"]) and got["w"]._version > writes
    assert sent["w"].untyped_storage().resizable() and got["w"].untyped_storage().resizable()
