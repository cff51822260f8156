"""Training under torchrun, data-parallel (DDP) or sharded (FSDP)."""
