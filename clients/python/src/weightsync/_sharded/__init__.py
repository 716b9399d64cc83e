"""Calls that every rank of a torch.distributed job makes together. Imported only for weights that are sharded."""
