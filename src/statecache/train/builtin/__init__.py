"""Initialising a new, small Mamba-2: the start of the builtin model."""
