"""Four learners on real daemons train a character model of 0.3M parameters, in 24 rounds of 40 steps.

    python bench/rounds.py [CASE...]

It needs torch and the client, and prints a line for each case. A case is one of CASES, and takes a minute or two.
With `+faults` after its name, a learner is killed and restarted, and later the merging writer is killed.
The text is the Python standard library's own source, so figures move a little with Python's version.
"""

import json
import math
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import weightsync

MAIN = Path(__file__).resolve().parents[1] / "dist/src/cli/main.js"
MODEL = "characters"
LEARNERS, ROUNDS, STEPS, BATCH = 4, 24, 40, 8
LETTERS, CONTEXT, WIDTH, HEADS, LAYERS = 97, 32, 108, 4, 2
LEARNER_DOWN, WRITER_DIES = range(8, 10), 14
WAIT = 120

# The learners' rate, the model's dtype, and the policy.
CASES = {
    "fedavg": (2e-3, "f32", {"strategy": "fedavg"}),
    "outer": (2e-3, "f32", {"outer_lr": 0.7, "outer_momentum": 0.9, "outer_warmup": 4}),
    "sparse": (2e-3, "f32", {"top_k": 0.03}),
    "sparse-bf16": (2e-3, "bf16", {"top_k": 0.03}),
    "fine-f32": (3e-6, "f32", {}),
    "fine-bf16": (3e-6, "bf16", {}),
}


def letters_of(paths: list[Path]) -> torch.Tensor:
    """Printable ASCII, then a new line, then one letter for all the rest."""
    table = bytes(byte - 32 if 32 <= byte < 127 else 95 if byte == 10 else 96 for byte in range(256))
    text = b"".join(path.read_bytes() for path in paths).translate(table)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def windows(text: torch.Tensor, count: int, random: torch.Generator) -> torch.Tensor:
    starts = torch.randint(len(text) - CONTEXT - 1, (count,), generator=random)
    return text.unfold(0, CONTEXT + 1, 1)[starts]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.LayerNorm(WIDTH, bias=False)
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.ReLU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        parts = self.attention_in(self.before_attention(states)).chunk(3, -1)
        by_head = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        return states + self.feed(states)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(LETTERS, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.output = nn.Linear(WIDTH, LETTERS, bias=False)
        self.last_norm = nn.LayerNorm(WIDTH, bias=False)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        random = torch.Generator().manual_seed(0)
        for matrix in (each for each in self.parameters() if each.dim() == 2):
            matrix.data = 0.04 * torch.randn(matrix.shape, generator=random)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss."""
        states = self.layers(self.letters(text[:, :-1]) + self.places.weight)
        return functional.cross_entropy(self.output(self.last_norm(states)).transpose(1, 2), text[:, 1:])


class Trainer:
    """AdamW, whose moments last from round to round. The rate warms up for 20 steps, then falls to a tenth."""

    def __init__(self, text: torch.Tensor, seed: int, rate: float) -> None:
        self.text, self.random = text, torch.Generator().manual_seed(seed)
        self.model = Transformer()
        self.optimiser = torch.optim.AdamW(self.model.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimiser, lambda done: self.share_at(done + 1))

    @staticmethod
    def share_at(step: int) -> float:
        return min(1, step / 20) * (0.1 + 0.9 * math.cos(math.pi / 2 * step / (ROUNDS * STEPS)) ** 2)

    def train(self) -> float:
        for _ in range(STEPS):
            self.optimiser.zero_grad()
            loss = self.model(windows(self.text, BATCH, self.random))
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimiser.step()
            self.schedule.step()
        return loss.item()


class Daemon:
    def __init__(self, folder: Path, stack: ExitStack, ticket: str | None = None) -> None:
        self.folder = folder
        self.start(*(["--join", ticket] if ticket else []))
        stack.callback(self.kill)
        self.mesh = stack.enter_context(weightsync.connect(folder, timeout=WAIT))

    def start(self, *flags: str) -> None:
        command = ["node", MAIN, "run", "--listen", "/ip4/127.0.0.1/tcp/0", "--dir", self.folder, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cli(self, *arguments: str) -> dict:
        command = ["node", MAIN, *arguments, "--dir", self.folder, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def reach(self, seq: int) -> None:
        deadline = time.monotonic() + WAIT
        while self.mesh.status()["models"].get(MODEL, {}).get("seq", 0) < seq:
            if time.monotonic() > deadline:
                sys.exit(f"{self.folder.name} did not reach version {seq}: {self.mesh.status()['problems']}")
            time.sleep(0.02)

    def record_bytes(self, path: str) -> int:
        """Of the JSON in the last line of a stored file."""
        [file] = self.folder.glob(f"models/*/{path}")
        stored = json.loads(file.read_text().splitlines()[-1].partition(" ")[2])
        return len(json.dumps(stored.get("record") or stored["head"], separators=(",", ":")))


def run(case: str, folder: Path, stack: ExitStack) -> dict:
    name, _, faults = case.partition("+")
    rate, dtype, policy = CASES[name]
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=str)
    shards = letters_of([path for at, path in enumerate(sources) if at % 10 > 0]).chunk(LEARNERS)
    held_out = windows(letters_of(sources[::10]), 256, torch.Generator().manual_seed(0))
    trainers = [Trainer(shard, at + 1, rate) for at, shard in enumerate(shards)]
    judge = Transformer().requires_grad_(False)

    writer = Daemon(folder / "writer", stack)
    ticket = writer.cli("invite", "--role", "learner")["ticket"]
    learners = [Daemon(folder / f"learner-{at}", stack, ticket) for at in range(LEARNERS)]
    standby = faults and Daemon(folder / "standby", stack, writer.cli("invite", "--role", "writer")["ticket"])
    writer.mesh.set_policy(MODEL, quorum=LEARNERS, **policy)
    writer.mesh.publish(MODEL, judge, dtype=dtype, wait_for=LEARNERS + bool(standby))
    writer.mesh.load(MODEL, judge)
    first_loss = judge(held_out).item()
    before = [each.mesh.status()["traffic"] for each in learners]
    ups, downs = [], []
    for number in range(1, ROUNDS + 1):
        if faults and number == LEARNER_DOWN.start:
            learners[-1].kill()
            writer.mesh.set_policy(MODEL, quorum=LEARNERS - 1)
        if faults and number == LEARNER_DOWN.stop:
            learners[-1].start()
            writer.mesh.set_policy(MODEL, quorum=LEARNERS)
        for at, (daemon, trainer) in enumerate(zip(learners, trainers, strict=True)):
            if daemon.process.poll() is not None:
                continue
            if standby and number == WRITER_DIES and at == 2:
                writer.kill()
                writer = standby
            daemon.reach(number)
            base = daemon.mesh.load(MODEL, trainer.model)
            sent = daemon.mesh.contribute(MODEL, trainer.model, base=base, metrics={"loss": trainer.train()})
            ups.append(sent.bytes + daemon.record_bytes(f"contributions/{sent.id}"))
        writer.reach(number + 1)
        downs.append(writer.mesh.load(MODEL, judge).bytes + writer.record_bytes("head"))

    merges = [version.merge for version in writer.mesh.log(MODEL) if version.merge]
    result = {
        "loss": [round(first_loss, 4), round(judge(held_out).item(), 4)],
        "up": {"mean": sum(ups) // len(ups), "most": max(ups)},
        "down": {"mean": sum(downs) // len(downs), "most": max(downs)},
        "afresh": [ROUNDS - at for at, merge in enumerate(merges) if merge.state == "afresh"],
        "contributions": sum(len(merge.contributors) for merge in merges),
        "recomputed": writer.cli("verify", MODEL)["counts"]["merges"],
    }
    if not faults:
        # All that a learner's streams carried, with acks and what it passed on to others.
        after = [each.mesh.status()["traffic"] for each in learners]
        moved = {way: sum(b[way] - a[way] for a, b in zip(before, after, strict=True)) for way in ("sent", "received")}
        result["traffic"] = {way: total // (LEARNERS * ROUNDS) for way, total in moved.items()}
    return result


def main() -> None:
    torch.set_num_threads(1)
    for case in sys.argv[1:] or CASES:
        if case.removesuffix("+faults") not in CASES:
            sys.exit(f"There is no case {case!r}. Use one of {', '.join(CASES)}.")
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            print(case, json.dumps(run(case, Path(folder), stack)), flush=True)


if __name__ == "__main__":
    main()
