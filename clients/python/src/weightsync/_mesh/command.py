"""The command line, for what only it can do."""

import json
import subprocess
from typing import Any

from weightsync_daemon import command

from .._errors import WeightSyncError, error_of


def result_of(*arguments: str) -> Any:
    """Of a command with --json."""
    words = [*command(), *arguments]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    try:
        reply = json.loads(done.stdout)
    except ValueError:
        raise WeightSyncError(f"The command failed with status {done.returncode}. {done.stderr.strip()}") from None
    if failure := reply.pop("error", None):
        raise error_of(failure["code"], failure["message"], failure["retryable"], reply)
    return reply
