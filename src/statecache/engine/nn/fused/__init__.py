"""The `mamba-ssm` back end: its scan and state update, and Triton kernels for all around them."""
