"""Runs train.py and two generate.py, each on its own daemon, and compares their weights at every version.

Midway it kills one generator's daemon, publishes without it, and starts it again. Exits with 1 if any bit differs.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WEIGHTSYNC = [sys.executable, "-m", "weightsync"]
PROMPTS = {"a": "A function is", "b": "The statement"}
PATIENCE = 600


class Child:
    """A process that prints a JSON object a line, and that ends when `stack` does."""

    def __init__(self, stack: ExitStack, name: str, command: list[str]) -> None:
        self.name = name
        # Three torch processes share this machine's cores.
        quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        env = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 3)), **quiet, **os.environ}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self._lines: queue.Queue[str | None] = queue.Queue()
        stack.callback(self.kill)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout or ():
            self._lines.put(line)
        self._lines.put(None)

    def report(self) -> dict[str, Any]:
        try:
            line = self._lines.get(timeout=PATIENCE)
        except queue.Empty:
            sys.exit(f"{self.name} has said nothing for {PATIENCE} s.")
        if line is None:
            sys.exit(f"{self.name} exited with code {self._process.wait()}.")
        return json.loads(line)

    def proceed(self) -> None:
        print(file=self._process.stdin, flush=True)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def start_daemon(stack: ExitStack, folder: Path, *flags: str) -> Child:
    command = [*WEIGHTSYNC, "run", "--listen", "/ip4/127.0.0.1/tcp/0", "--dir", str(folder), "--json"]
    daemon = Child(stack, f"The daemon of {folder.name}", [*command, "--log-level", "warn", *flags])
    daemon.report()
    return daemon


def start_script(stack: ExitStack, script: str, folder: Path, *flags: str) -> Child:
    return Child(stack, folder.name, [sys.executable, str(HERE / script), "--dir", str(folder), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="3 or more")
    steps = parser.parse_args().steps
    if steps < 3:
        parser.error("--steps must be 3 or more: one before the kill, one during it and one after.")

    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weightsync-")))
        start_daemon(stack, root / "trainer")
        invite = [*WEIGHTSYNC, "invite", "--dir", str(root / "trainer"), "--json"]
        ticket = json.loads(subprocess.run(invite, stdout=subprocess.PIPE, check=True).stdout)["ticket"]
        daemons = {name: start_daemon(stack, root / name, "--join", ticket) for name in PROMPTS}
        trainer = start_script(stack, "train.py", root / "trainer", "--steps", str(steps), "--paced")
        generators = [start_script(stack, "generate.py", root / name, "--prompt", PROMPTS[name]) for name in PROMPTS]

        for step in range(1, steps + 1):
            is_midway = step == steps // 2 + 1
            if is_midway:
                print("Killing the daemon of b")
                daemons["b"].kill()
            trainer.proceed()
            published = trainer.report()
            print(
                f"version {published['seq']}: loss {published['loss']:.2f}, {published['bytes'] / 2**20:.1f} MiB, "
                f"SHA-256 {published['digest'][:12]}"
            )
            if is_midway:
                print("Starting the daemon of b again")
                start_daemon(stack, root / "b")
            for generator in generators:
                held = generator.report()
                if (held["seq"], held["digest"]) != (published["seq"], published["digest"]):
                    sys.exit(f"{generator.name} differs: version {held['seq']}, SHA-256 {held['digest'][:12]}.")
                print(f"  {generator.name}: {held['digest'][:12]} {held['text']!r}", flush=True)
        print(f"Both generators held all {steps} versions, bit for bit.")


if __name__ == "__main__":
    main()
