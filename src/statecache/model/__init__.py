"""Checkpoints as configuration, arrays and tokenizer, and the state that a model is left with."""
