"""Answer questions from cached, composed Mamba-2 states."""

__version__ = "0.1.0"
