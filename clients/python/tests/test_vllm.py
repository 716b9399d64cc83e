"""The vLLM plugin, in two tensor-parallel workers that a real daemon drives."""

import importlib
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import MAIN

import weightsync
from weightsync._tensors.change import Change

torch = pytest.importorskip("torch")
pytest.importorskip("huggingface_hub")
stand_in = importlib.import_module("vllm_stand_in")
_places = importlib.import_module("weightsync.vllm._places")


@pytest.fixture(scope="module")
def engine_class():
    with pytest.MonkeyPatch.context() as patch:
        for name, module in stand_in.modules().items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(torch.distributed, "all_gather_object", stand_in.GROUP.all_gather_object)
        yield importlib.import_module("weightsync.vllm._engine").WeightSyncEngine


class Run:
    def __init__(self, server, node, dtype):
        torch.manual_seed(0)
        self.server, self.node = server, node
        self.weights = {name: torch.randn(shape).to(dtype) for name, shape in stand_in.SHAPES.items()}
        self.weights["head"] = self.weights["embed"]

    def step(self, **options):
        """Few elements of each tensor change, but all of the norm."""
        for name in stand_in.SHAPES:
            tensor = self.weights[name]
            tensor[torch.rand(tensor.shape) < (1 if name == "norm" else 0.02)] += 0.5
        return self.node.publish("policy", self.weights, **{"wait": True, "timeout": 60, **options})

    def served(self):
        assert not self.server.is_paused
        return self.held(self.weights)

    def held(self, weights):
        """How each worker came by those weights, which it must have as a fresh one does."""
        for model in self.server.models:
            fresh = stand_in.Model(model.rank, model.repack)
            stand_in.start_reload(fresh)
            fresh.load_weights(weights.items())
            stand_in.finish_reload(fresh, None, None)
            for (name, ours), theirs in zip(model.named_parameters(), fresh.parameters()):
                assert torch.equal(ours.view(torch.int16), theirs.view(torch.int16)), name
            assert model.norm_sum == fresh.norm_sum
        return [model.calls[-1] for model in self.server.models]

    def problem(self, text):
        deadline = time.monotonic() + 60
        while text not in str(problem := self.node.status()["models"]["policy"]["problem"]):
            assert time.monotonic() < deadline, problem
            time.sleep(0.02)


@pytest.fixture
def serve(engine_class, tmp_path, monkeypatch):
    monkeypatch.delenv("WEIGHTSYNC_DIR", raising=False)
    with ExitStack() as stack:

        def start(dtype=torch.bfloat16, **options):
            server = stack.enter_context(stand_in.Server(engine_class, tmp_path, **options))
            stack.callback(server.shutdown)
            settings = {"command": ["node", str(MAIN)], "model": "policy", "engine": f"vllm-plugin={server.url}"}
            return Run(server, stack.enter_context(weightsync.start(**settings)), dtype)

        yield start


PATCHED, RELOADED = ["patch"] * 2, ["reload"] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_steps_are_scattered_into_fused_and_sharded_layers(serve, dtype):
    run = serve(dtype)
    run.step()
    assert run.served() == RELOADED
    if dtype == torch.bfloat16:
        run.weights["k"][3, 3] = torch.nan
    for _ in range(3):
        run.step(allow_non_finite=True)
        assert run.served() == PATCHED


@pytest.mark.parametrize("options", [{"repack": True}, {"quantization": "fp8"}])
def test_repacked_or_quantised_weights_are_reloaded_from_what_was_staged(serve, options, monkeypatch):
    run = serve(**options)
    run.step()
    module, fetched = sys.modules["weightsync.vllm._engine"], []
    download = module.download_patches

    def watched(*args, **query):
        fetched.append((query["since"] is not None, run.server.is_paused))
        return download(*args, **query)

    monkeypatch.setattr(module, "download_patches", watched)
    run.step()
    assert (run.served(), fetched) == (RELOADED, [(True, False)] * 2)
    assert all(torch.equal(model.head.packed, model.embed) for model in run.server.models)


def test_weights_or_a_copy_that_something_else_has_written_to_are_replaced_whole(serve):
    run = serve()
    run.step()
    run.server.models[1].qk.data.zero_()
    run.step()
    assert run.served() == ["patch", "reload"]
    run.server.workers[0].weight_transfer_engine._copy.shared["embed"][0] ^= 1
    run.step()
    assert run.served() == RELOADED


def test_a_patch_and_then_a_reload_that_stop_halfway_leave_no_mix_that_serves(serve, monkeypatch):
    run = serve()
    run.step()
    model, engine = run.server.models[1], run.server.workers[1].weight_transfer_engine
    before, resumed = {name: each.clone() for name, each in run.weights.items()}, []

    def write_badly(self, tensors, write=_places.Scatter.write):
        if self._places is not engine._places:
            return write(self, tensors)
        model.out.data[:8] = 0
        raise RuntimeError("CUDA out of memory")

    def load_badly(given, load=model.load_weights):
        weights = list(given)
        if torch.equal(dict(weights)["norm"], before["norm"]):
            return load(weights)
        load(weights[:2])
        raise RuntimeError("CUDA out of memory")

    def answer(path, body, answer=run.server.answer):
        if path == "resume":
            resumed.append(run.held(before))
        return answer(path, body)

    monkeypatch.setattr(_places.Scatter, "write", write_badly)
    model.load_weights, run.server.answer = load_badly, answer
    run.step(wait=False)
    run.problem("CUDA out of memory. It serves version 1")
    assert resumed[0] == ["patch", "reload"]


def test_a_loader_that_writes_to_what_it_is_given_spoils_nothing(serve):
    run = serve()
    for model in run.server.models:
        load = model.load_weights
        model.load_weights = lambda weights, load=load: load(
            (name, each.neg_().neg() if name == "q" else each) for name, each in weights
        )
    for _ in range(2):
        run.step()
        assert run.served() == RELOADED


def test_the_workers_say_what_they_started_on(serve, tmp_path):
    (tmp_path / "config.json").write_text('{"rope_theta": 1}')
    run = serve()
    run.step(files={"config.json": b'{"rope_theta": 2}'}, wait=False)
    run.problem("another config.json (rope_theta)")
    run.step(files={"config.json": b'{"rope_theta": 1}'})
    assert run.served() == RELOADED


def test_a_patch_lands_where_the_loader_would_put_it_for_any_views():
    random = np.random.default_rng(1)

    def view(tensor, shape):
        """Of that shape, with any start, steps and order of dimensions."""
        steps = random.integers(1, 3, 3)
        starts = [random.integers(0, 9 - (size - 1) * step) for size, step in zip(shape, steps)]
        chosen = tuple(slice(at, at + (size - 1) * step + 1, step) for at, size, step in zip(starts, shape, steps))
        return tensor.permute(*random.permutation(3).tolist())[chosen]

    for _ in range(200):
        shape, checkpoint, held = random.integers(1, 6, 3), torch.zeros(9, 9, 9), torch.zeros(9, 9, 9)
        source, target = view(checkpoint, shape), view(held, shape)
        places = _places.Places({"w": checkpoint}, lambda source=source, target=target: target.copy_(source))
        indices = np.flatnonzero(random.random(729) < 0.5)
        values = random.random(len(indices), np.float32) + 1
        checkpoint.view(-1)[indices] = torch.from_numpy(values)
        scatter = _places.Scatter(places)
        scatter.add("w", Change("F32", 0, 729, values.view("i4"), indices.astype("u4")))
        scatter.write({"w": checkpoint})
        assert torch.equal(target, source) and held.count_nonzero() == source.count_nonzero()
