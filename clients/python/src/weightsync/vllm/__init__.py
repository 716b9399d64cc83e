"""A weight-transfer back end for vLLM, which finds it by an entry point. The daemon drives it: see docs/engines.md."""


def register() -> None:
    """vLLM may call this more than once in a process."""
    from contextlib import suppress

    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    with suppress(ValueError):
        WeightTransferEngineFactory.register_engine("weightsync", f"{__name__}._engine", "WeightSyncEngine")
