"""The driver of the C++ kernels: the engine for CPUs, which never imports torch."""
