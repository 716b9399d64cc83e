"""Serves a model in real vLLM on the CPU, and compares its log-probabilities after updates with a fresh engine's.

    python bench/real_vllm.py [--plain] [--workers 2]                  # a tiny Llama, through updates and failures
    python bench/real_vllm.py --tied                                   # a tied head, in vLLM before 0.35
    python bench/real_vllm.py [--plain] --steps .cache/steps/bf16-3e-6   # the pause, with the steps of make_steps.py

On a CPU vLLM repacks its weights, and so takes no patches. `--plain` has it keep them as it does on a GPU.
It needs vLLM's CPU build, peft and this project's Python client in one environment, and `npm run build`.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from vllm_parts.pause import compare_pauses
from vllm_parts.server import COMMAND, PATIENCE, PLAIN, PLUGIN, Server, until

import weightsync

WAYS = {"vllm": [], "vllm-plugin": PLUGIN}


def llama(seed: int, is_tied: bool = False) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, initializer_range=0.1, architectures=["LlamaForCausalLM"], tie_word_embeddings=is_tied, **sizes
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def report_requests(what: str, answers: list[object], may_refuse: bool = False) -> None:
    refused = [each for each in answers if isinstance(each, OSError)]
    print(f"{what}: {len(refused)} of {len(answers)} requests refused", flush=True)
    assert answers and (may_refuse or not refused), refused[:1]


def check_adapters(server: Server, trainer: weightsync.Mesh, base: Any, root: Path) -> None:
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    seen = [server.logprobs()]
    for step in (1, 2):
        for parameter in adapted.parameters():
            parameter.data *= -1 if parameter.requires_grad and parameter.shape[0] == 8 else 1
        adapted.save_pretrained(root / f"adapter-{step}")
        server.post("/v1/load_lora_adapter", {"lora_name": f"fresh-{step}", "lora_path": str(root / f"adapter-{step}")})
        trainer.publish("adapter", adapted)
        trainer.promote("adapter", "stable", wait_for="server")
        logprobs = server.logprobs("adapter")
        assert logprobs == server.logprobs(f"fresh-{step}") and logprobs not in seen
        seen.append(logprobs)
        print(f"vllm: adapter {step} equals the same adapter loaded afresh", flush=True)
    with server.busy("adapter") as answers:
        for at in (1, 2) * 10:
            trainer.promote("adapter", "stable", at=at, wait_for="server")
    assert server.logprobs("adapter") == seen[-1]
    report_requests("vllm: 20 updates of an adapter", answers, version("vllm").startswith("0.32."))


def run_way(
    way: str, flags: list[str], first: str, other: str, models: dict[str, Any], root: Path
) -> Iterator[tuple[str, str, Any]]:
    """Yields each step, the checkpoint that is to be served after it, and the log-probabilities."""
    server = Server(WAYS[way] + flags, root / f"{way}.log")
    place = {"mirror": root / "mirror"} if way == "vllm" else {"readers": root / "readers"}
    settings = {"name": "server", "channel": "stable", "model": ["policy", "adapter"] if way == "vllm" else "policy"}
    with (
        weightsync.start(command=COMMAND) as trainer,
        weightsync.start(
            join=trainer.invite(), command=COMMAND, engine=f"{way}={server.url}", **settings, **place
        ) as node,
    ):

        def promote(at: int | None = None) -> None:
            trainer.promote("policy", "stable", at=at, wait_for="server", timeout=PATIENCE)

        def status() -> Any:
            return node.status()["models"]["policy"]

        def problem() -> str:
            return str((status()["problem"] or {}).get("message"))

        with server.running(root / first):
            yield "fresh", first, server.logprobs()
            trainer.publish("policy", models[other])
            promote()
            yield "publish and promote", other, server.logprobs()
            trainer.publish("policy", models[first], wait=True)
            yield "publish alone", other, server.logprobs()
            promote()
            yield "promote", first, server.logprobs()
            promote(at=1)
            yield "promote backwards", other, server.logprobs()
            rollback = [*COMMAND, "rollback", "policy", "2", "--dir", str(trainer.dir)]
            subprocess.run(rollback, check=True, stdout=subprocess.DEVNULL)
            promote()
            yield "rollback", first, server.logprobs()
            with server.busy() as answers:
                for at in (1, 3) * 5:
                    promote(at)
            report_requests(f"{way}: 10 updates", answers)
            yield "updates under load", first, server.logprobs()

            models[first].config.rms_norm_eps *= 2
            trainer.publish("policy", models[first])
            models[first].config.rms_norm_eps /= 2
            trainer.promote("policy", "stable")
            until("another config is refused", lambda: "rms_norm_eps" in problem())
            promote(at=3)
        until("the node is not ready", lambda: not status()["ready"])
        with server.running(root / "c"):
            until("the node is ready", lambda: status()["ready"])
            yield "restart on other weights", first, server.logprobs()

            broken = models["c"].state_dict() | {"model.layers.1.self_attn.unknown.weight": torch.zeros(4)}
            order = sorted(broken, key=lambda name: name.replace("unknown", "p"))
            trainer.publish("policy", models[first])
            trainer.publish("policy", {name: broken[name] for name in order}, new_layout=True)
            trainer.promote("policy", "stable")
            until("another layout is refused", lambda: "names or shapes" in problem())
            yield "another layout", first, server.logprobs()
            # Without its label, the engine is handed that version, and stops in the middle of a fused layer.
            server.post("/update_weight_version", {"new_version": "default"})
            until("the engine has gone back", lambda: " again." in problem())
            print(f"{way}: {problem()}", flush=True)
            promote(at=3)
            yield "a reload that fails halfway", first, server.logprobs()
            if way == "vllm":
                check_adapters(server, trainer, llama(0), root)
    if way == "vllm-plugin":
        log = server.log.read_text()
        assert "a patch failed" not in log and ("will reload whole" in log) != (PLAIN[1] in flags), log[-6000:]


def check_updates(flags: list[str], root: Path) -> None:
    models = {"a": llama(0), "b": llama(0), "c": llama(1)}
    # Only a part of each fused layer differs, and but for the norms in few elements.
    for name, parameter in models["b"].named_parameters():
        if any(part in name for part in ("q_proj", "up_proj", "down_proj", "embed", "lm_head", "norm")):
            parameter.data.view(-1)[:: 1 if "norm" in name else 37] *= 1.5
    results = []
    for name, model in models.items():
        model.save_pretrained(root / name)

    # Each way's first engine is the fresh one for a checkpoint.
    for way, first, other in zip(reversed(WAYS), "ab", "ba"):
        for step, checkpoint, logprobs in run_way(way, flags, first, other, models, root):
            print(f"{way}: {step}: {checkpoint} {sum(logprobs):.6f}", flush=True)
            results.append((way, step, checkpoint, logprobs))
    fresh = {checkpoint: logprobs for _, step, checkpoint, logprobs in results if step == "fresh"}
    assert fresh["a"] != fresh["b"]
    wrong = [f"{way}: {step}" for way, step, checkpoint, logprobs in results if logprobs != fresh[checkpoint]]
    assert not wrong, f"These differ from a fresh engine: {wrong}"
    print(f"All {len(results) - len(fresh)} steps equal a fresh engine.")


def check_tied(flags: list[str], root: Path) -> None:
    server = Server(PLUGIN + flags, root / "vllm.log")
    models = [llama(seed, is_tied=True) for seed in (0, 1)]
    settings = {"command": COMMAND, "model": "policy"}
    with weightsync.start(engine=f"vllm={server.url}", mirror=root / "mirror", **settings) as node:

        def status() -> Any:
            return node.status()["models"]["policy"]

        node.publish("policy", models[0])
        until("the mirror has it", (root / "mirror" / "policy").exists)
        with server.running(root / "mirror" / "policy"):
            fresh = server.logprobs()
            until("the version that it started on is acked", lambda: status()["ready"])
            assert server.logprobs() == fresh
            node.publish("policy", models[1])
            until("the next is refused", lambda: "ties its head" in str(status()["problem"]))
            assert server.logprobs() == fresh and not status()["ready"]
            print(status()["problem"]["message"], flush=True)
            node.close()
            with weightsync.start(engine=f"vllm-plugin={server.url}", **settings) as other:
                for model in reversed(models):
                    other.publish("policy", model, wait=True, timeout=PATIENCE)
                    assert (server.logprobs() == fresh) == (model is models[0])
    print("From the mirror only the version that it started on is acked. The plugin loads both.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--tied", action="store_true")
    parser.add_argument("--workers", default="1")
    parser.add_argument("--steps", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.steps:
            compare_pauses(given.steps, Path(folder), given.plain)
        elif given.tied:
            check_tied(["--tensor-parallel-size", given.workers], Path(folder))
        else:
            flags = ["--enable-lora", "--tensor-parallel-size", given.workers, *PLAIN * given.plain]
            check_updates(flags, Path(folder))


if __name__ == "__main__":
    main()
