"""Teaching a Mamba-2 to answer from composed states."""
