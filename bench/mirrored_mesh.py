"""Two daemons on loopback: one to publish through, and one that keeps a mirror and serves followers."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import weightsync

MAIN = Path(__file__).resolve().parents[1] / "dist/src/cli/main.js"


def _cli(folder: Path, *arguments: object) -> Any:
    command = ["node", str(MAIN), *map(str, arguments), "--dir", str(folder), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise weightsync.WeightSyncError(result.stderr.strip())
    return json.loads(result.stdout)


@dataclass(frozen=True)
class MirroredMesh:
    root: Path
    writer: weightsync.Mesh
    reader: weightsync.Mesh

    def publish(self, name: str, source: Any, *flags: str) -> Path:
        """Takes a folder or an object. Returns the mirror's folder, once the reader's daemon has it."""
        if isinstance(source, Path):
            version = _cli(self.root / "writer", "publish", name, source, "--wait-for", 1, "--timeout", "2m", *flags)
            seq = version["seq"]
        else:
            seq = self.writer.publish(name, source, wait_for=1, timeout=120).seq
        mirror = (self.root / "mirror" / name).resolve()
        assert mirror.name.startswith(f"{seq}-")
        return mirror


@contextmanager
def mirrored_mesh() -> Iterator[MirroredMesh]:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(name: str, *flags: object) -> weightsync.Mesh:
            command = ["node", MAIN, "run", "--listen", "/ip4/127.0.0.1/tcp/0", "--dir", root / name, *flags]
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            return stack.enter_context(weightsync.connect(root / name, timeout=120))

        writer = start("writer")
        ticket = _cli(root / "writer", "invite")["ticket"]
        yield MirroredMesh(root, writer, start("reader", "--join", ticket, "--mirror", root / "mirror"))
