import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import MAIN
from ranks import Ranks, my

import weightsync

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from weightsync.trl import AsyncGRPOTrainer, WeightTransfer  # noqa: E402

CLONE = Path(__file__).resolve().parents[3]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    words = ["<end>", "<unknown>", *("x" * length for length in range(1, 63))]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>")
    (inner := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for each in messages %}{{ each.content }} <end> {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = {"num_key_value_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.1, "eos_token_id": 0}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes, **settings)).save_pretrained(folder)
    return str(folder)


def test_the_grpo_run_of_the_manual_runs_as_written(base, tmp_path, free_port):
    """With a smaller model and a free port."""
    guide = (CLONE / "docs/frameworks.md").read_text().partition("### 1.")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).replace("8000", free_port)
    script = re.sub("(?m)^MODEL=.*", f"MODEL={base}", script)
    (command := tmp_path / "weightsync").write_text(f'#!/bin/sh\nexec node "{MAIN}" "$@"\n')
    command.chmod(0o755)
    paths = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": paths, "CLONE": str(CLONE), "no_proxy": "127.0.0.1"}
    with (tmp_path / "report").open("w") as report:
        shell = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=env, stdout=report, start_new_session=True)
    try:
        assert shell.wait(400) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    rows = [line.split() for line in (tmp_path / "report").read_text().splitlines()[1:]]
    _, steps, _, ages, by_a, by_b = ([None if each == "None" else int(each) for each in its] for its in zip(*rows))
    first_run = len(rows) - 4
    assert first_run >= 5 and steps == [*range(first_run), 2, 3, 4, 5]
    assert ages == [5, 4, 3, *[None] * (first_run - 3), 3, 2, 1, 0]
    assert by_a[0] and not any(by_b[:4]) and sum(by_b[:first_run])
    assert sum(by_a[first_run:]) + sum(by_b[first_run:])
    # The workers gave each token the probability that the trainer does, but for bf16.
    ratios = [
        float(each) for each in re.findall(r"sampling_ratio/m..': '?([\d.]+)", (tmp_path / "train.log").read_text())
    ]
    assert ratios and all(abs(each - 1) < 0.05 for each in ratios)


def trainer_of(base, folder, transfer, **options):
    config = trl.AsyncGRPOConfig(str(folder), bf16=False, use_cpu=True, report_to="none")
    prompts = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "x"}]]})
    runpy.run_path(CLONE / "examples/grpo/on_cpu.py")["install"]()
    return AsyncGRPOTrainer(base, len, config, prompts, weight_transfer=transfer, **options)


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def test_an_adapter_is_merged_into_a_model_that_loads(base, mesh, learner, name, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    trainer = trainer_of(base, tmp_path, WeightTransfer(name, mesh=mesh, wait_for=1), peft_config=lora)
    trainer._sync_weight()
    mirror = learner.flags[-1] / name
    torch.testing.assert_close(load(mirror).state_dict(), trainer.model.merge_and_unload().state_dict())
    assert transformers.AutoTokenizer.from_pretrained(mirror).chat_template


def test_samples_count_as_new_only_once_the_servers_have_the_version(base, mesh, remote, name, tmp_path):
    trainer = trainer_of(base, tmp_path, WeightTransfer(name, mesh=mesh, wait_for=1))
    labels = []
    remote.follow(name, load(base), on_version=lambda _: labels.append(trainer.rollout_worker.model_version))
    for _ in range(2):
        trainer._sync_weight()
    assert (labels, trainer.rollout_worker.model_version) == ([0, 1], 2)

    lagging = trainer_of(base, tmp_path, WeightTransfer(name, mesh=mesh, max_lag=1))
    lagging._sync_weight()
    assert (lagging.model_version, lagging.rollout_worker.model_version) == (1, 0)
    with pytest.raises(weightsync.BadArgumentError, match="max_staleness"):
        trainer_of(base, tmp_path, WeightTransfer(name, max_lag=5))


def test_training_needs_a_server_and_outlasts_one_that_is_stuck(base, new_daemon, name, tmp_path):
    with weightsync.connect(new_daemon().start().folder) as mesh:
        trainer = trainer_of(base, tmp_path, WeightTransfer(name, mesh=mesh, timeout=3))
        with pytest.raises(weightsync.NotServingError, match="No other node follows"):
            trainer._sync_weight()
        new_daemon("--join", mesh.invite(), "--name", "stuck", "--min-clients", "1").start()
        with pytest.raises(weightsync.WaitTimeoutError, match="stuck"):
            trainer._sync_weight()
        with weightsync.connect(new_daemon("--join", mesh.invite()).start().folder) as server:
            server.follow(name, load(base)).wait_for(2, 60)
            with pytest.warns(weightsync.WeightSyncWarning, match="goes on .*stuck"):
                trainer._sync_weight()
        assert trainer.rollout_worker.model_version == 1


def sync_on_ranks(base, folder, name, lora, is_sharded):
    """Only the first rank has a daemon."""
    mesh = weightsync.connect(folder if my.rank == 0 else folder / "nowhere")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"]) if lora else None
    trainer = trainer_of(base, folder.parent / name, WeightTransfer(name, mesh=mesh, wait_for=0), peft_config=config)
    if is_sharded:
        torch.distributed.fsdp.fully_shard(trainer.model)
    trainer._sync_weight()
    return trainer.accelerator.num_processes, trainer.model_version


def test_two_ranks_make_one_version(base, mesh, name, tmp_path):
    ranks = Ranks(2, tmp_path)
    try:
        for at, (lora, is_sharded) in enumerate([(False, False), (False, True), (True, True)]):
            assert ranks.each(sync_on_ranks, base, mesh.dir, f"{name}{at}", lora, is_sharded) == [(2, 1), (2, 0)]
            served = load(base)
            served.lm_head.weight.data.zero_()
            assert mesh.load(f"{name}{at}", served).seq == 1
            torch.testing.assert_close(served.state_dict(), load(base).state_dict())
    finally:
        ranks.stop()
