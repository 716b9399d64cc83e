"""The rsync daemon's own protocol, with no ssh. The step's file replaces the follower's; loading it is not timed."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from agent import Peer, Reply, free_port, now


class Rsync(Peer):
    """The follower pulls as soon as the step is there."""

    copy: Path | None = None

    def load(self, file: str, **_: Any) -> None:
        super().load(file)
        self.file = Path(file)

    def listen(self, ip: str, dir: str) -> Any:
        self.current = Path(dir, "model")
        port = free_port(ip)
        settings = Path(dir, "rsyncd.conf")
        settings.write_text(f"use chroot = no\nreverse lookup = no\n[steps]\npath = {dir}\n")
        if os.getuid() == 0:
            settings.write_text(f"uid = 0\n{settings.read_text()}")
        command = ["rsync", "--daemon", "--no-detach", f"--config={settings}", f"--address={ip}", f"--port={port}"]
        subprocess.Popen(command, stdin=subprocess.DEVNULL)
        for _ in range(500):
            with socket.socket() as probe:
                if probe.connect_ex((ip, port)) == 0:
                    return f"rsync://{ip}:{port}/steps/model"
            time.sleep(0.01)
        raise TimeoutError("The rsync daemon did not start.")

    def connect(self, address: str, dir: str, file: str, **_: Any) -> None:
        self.address = address
        self.copy = Path(shutil.copy(file, Path(dir, "model")))

    def prepare(self) -> None:
        if not self.copy:
            self.current.unlink(missing_ok=True)
            os.link(self.file, self.current)

    def send(self) -> Reply:
        return {"at": now()}

    def receive(self) -> Reply:
        subprocess.run(["rsync", "--ignore-times", sys.argv[1], self.address, str(self.copy)], check=True)
        return {"at": now()}

    def check(self) -> Reply:
        if self.copy:
            self.load(str(self.copy))
        return super().check()


Rsync().serve()
