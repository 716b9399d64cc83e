"""Real gloo ranks on loopback, which run a test's functions and keep their state between them."""

import multiprocessing
import multiprocessing.forkserver
import os
import traceback
import types
import warnings

my = types.SimpleNamespace()
"""In a rank: its `rank`, and whatever the test keeps."""

PATIENCE = 120
# Importing these takes longer than all of the tests, so it is done once, in a process that the ranks are forked from.
PRELOADED = [
    "peft",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "transformers.trainer",
]


def preload():
    """Returns at once, so the imports run beside the tests that come first."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()


def serve(pipe, rank, size, file):
    import torch
    import torch.distributed as dist

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=size)
    my.rank = rank
    while True:
        function, args, options = pipe.recv()
        try:
            pipe.send((True, function(*args, **options)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(
                context.Process(target=serve, args=(theirs, rank, size, folder / "store"), daemon=True)
            )
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def start(self, function, *args, **options):
        for pipe in self.pipes:
            pipe.send((function, args, options))

    def results(self):
        """None for a rank that has died."""
        replies = []
        for rank, pipe in enumerate(self.pipes):
            assert pipe.poll(PATIENCE), f"Rank {rank} hangs."
            try:
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                replies.append((True, None))
        for is_fine, value in replies:
            assert is_fine, value
        return [value for _, value in replies]

    def each(self, function, *args, **options):
        self.start(function, *args, **options)
        return self.results()

    def same(self, function, *args, **options):
        first, *others = self.each(function, *args, **options)
        assert others == [first] * len(others)
        return first

    def are_alive(self):
        return len(self.pipes) == len(self.processes) and all(each.is_alive() for each in self.processes)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
