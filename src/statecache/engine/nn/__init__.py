"""The layers in plain torch: the reference, the engine for GPUs, and the one that trains."""
