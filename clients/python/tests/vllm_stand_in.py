"""What the plugin touches of vLLM 0.36: its modules, a worker's calls, and a model whose layers are fused and sharded.

The daemon and the plugin are the real ones. bench/real_vllm.py runs them with the real vLLM.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import ModuleType, SimpleNamespace

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = {"embed": (1200, 1024), "q": (64, 32), "k": (16, 32), "out": (32, 64), "experts": (2, 32, 48), "norm": (32,)}


class Packing:
    def process_weights_after_loading(self, head):
        head.packed = head.weight.clone()


class Head(torch.nn.Module):
    """As on a CPU before vLLM 0.35, it computes with a copy that a reload does not renew."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.quant_method, self.packed = weight, Packing(), None


class Model(torch.nn.Module):
    """One of two shards. With `repack`, it computes with `out` in another order than the checkpoint's."""

    def __init__(self, rank, repack=False):
        super().__init__()
        self.rank, self.repack, self.calls, self.is_reloading = rank, repack, [], False
        shapes = {"embed": (608, 1024), "qk": (40, 32), "out": (32, 32), "experts": (2, 24, 32), "norm": (32,)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.ones(shape, dtype=torch.bfloat16, device=DEVICE), False))
        self.head = Head(self.embed)

    def load_weights(self, weights):
        loaded = set()
        for name, tensor in weights:
            if name == "head":
                continue
            if name == "embed":
                self.embed.data[:600].copy_(tensor.chunk(2)[self.rank])
                self.embed.data[600:].fill_(0)
            elif name in ("q", "k"):
                self.qk.data[slice(0, 32) if name == "q" else slice(32, 40)].copy_(tensor.chunk(2)[self.rank])
            elif name == "experts":
                for expert, own in zip(tensor, self.experts.data):
                    own.copy_(expert.t().chunk(2)[self.rank])
            else:
                getattr(self, name).data.copy_(tensor.chunk(2, 1)[self.rank] if name == "out" else tensor)
            loaded.add("qk" if name in ("q", "k") else name)
        return loaded


def start_reload(model):
    model.is_reloading = True


def finish_reload(model, config, device):
    assert model.is_reloading
    model.is_reloading = False
    if model.repack:
        model.out.data.copy_(model.out.flip(1))
    model.norm_sum = model.norm.sum()
    model.calls.append("reload")


def finalize_model_weights(model):
    model.norm_sum = model.norm.sum()
    model.calls.append("patch")


class WeightTransferEngine:
    def __init__(self, config, vllm_config, device, model):
        self.model_config, self.device, self.model = vllm_config.model_config, device, model

    def parse_update_info(self, given):
        return self.update_info_cls(**given)


class WorkerBase: ...


class Group:
    """Its workers are made in turn."""

    world_size, rank_in_group, cpu_group = 2, 0, None

    def __init__(self):
        self._given, self._barrier = {}, threading.Barrier(2, timeout=60)

    def all_gather_object(self, every, own, group):
        self._given[self._barrier.wait()] = own
        self._barrier.wait()
        every[:] = self._given.values()

    def broadcast_object(self, given):
        self.first = self.first if self.rank_in_group else given
        return self.first


GROUP = Group()


def modules():
    made = {}
    for path, members in {
        "distributed": {"get_tp_group": lambda: GROUP},
        "distributed.weight_transfer.base": {"WeightTransferEngine": WeightTransferEngine},
        "v1.worker.worker_base": {"WorkerBase": WorkerBase},
        "model_executor.layers.attention": {"is_deferred_attention_layer": None},
        "model_executor.layers.vocab_parallel_embedding": {
            "ParallelLMHead": Head,
            "UnquantizedEmbeddingMethod": Packing,
        },
        "model_executor.model_loader.weight_utils": {"finalize_model_weights": finalize_model_weights},
        "model_executor.model_loader.reload": {"start_reload": start_reload, "finish_reload": finish_reload},
        "model_executor.model_loader.reload.layerwise": {
            "get_layerwise_info": lambda _: SimpleNamespace(loaded_weights=[])
        },
    }.items():
        name = "vllm"
        for part in path.split("."):
            parent, name = made.setdefault(name, ModuleType(name)), f"{name}.{part}"
            setattr(parent, part, made.setdefault(name, ModuleType(name)))
        vars(made[name]).update(members)
    return made


class Server(HTTPServer):
    def __init__(self, engine_class, folder, repack=False, quantization=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.label, self.is_paused = f"http://127.0.0.1:{self.server_port}", "default", False
        place = {"model": str(folder), "tokenizer": str(folder), "revision": None, "tokenizer_revision": None}
        config = SimpleNamespace(model_config=SimpleNamespace(quantization=quantization, **place))
        self.models, self.workers = [Model(rank, repack) for rank in (0, 1)], [WorkerBase(), WorkerBase()]
        for GROUP.rank_in_group, (worker, model) in enumerate(zip(self.workers, self.models)):
            worker.weight_transfer_engine = engine_class(None, config, DEVICE, model)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, path, body):
        if path == "collective_rpc":
            return {"results": [getattr(each, body["method"])(**body["kwargs"]) for each in self.workers]}
        if path in ("start_weight_update", "update_weights", "finish_weight_update"):
            assert self.is_paused
            given = [body["update_info"]] if path == "update_weights" else []
            with ThreadPoolExecutor() as pool:
                calls = [pool.submit(getattr(each.weight_transfer_engine, path), *given) for each in self.workers]
            # After an earlier failure, vLLM before 0.36 reads the other workers' replies too late.
            calls[0].result()
        self.is_paused = {"pause": True, "resume": False}.get(path, self.is_paused)
        self.label = body.get("new_version") or body.get("weight_version") or self.label
        return {"weight_version": self.label, "data": [{"id": "policy", "root": "/in/a/container"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        try:
            status, reply = 200, self.server.answer(self.path[1:].partition("?")[0], body)
        except Exception as error:
            status, reply = 500, {"error": {"message": str(error)}}
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST
