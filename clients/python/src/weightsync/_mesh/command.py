"""The command line, for what only it can do."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from .._errors import NoDaemonError, WeightSyncError, error_of, quote

Command = str | os.PathLike[str] | Sequence[str]


def words_of(command: Command, call: str) -> list[str]:
    words = [os.fspath(each) for each in ([command] if isinstance(command, str | os.PathLike) else command)]
    if not words or not (program := shutil.which(words[0])):
        raise NoDaemonError(
            f"There is no program {quote(words[0] if words else '')}. Install the weightsync command line, "
            f"or give {call}() its path as `command`."
        )
    return [os.path.abspath(program), *words[1:]]


def result_of(words: Sequence[str]) -> Any:
    """Of a command with --json."""
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    try:
        reply = json.loads(done.stdout)
    except ValueError:
        raise WeightSyncError(
            f"{quote(words[0])} failed with status {done.returncode}. {done.stderr.strip()}"
        ) from None
    if failure := reply.pop("error", None):
        raise error_of(failure["code"], failure["message"], failure["retryable"], reply)
    return reply
