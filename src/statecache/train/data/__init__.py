"""Training examples: from a recipe's sources to batches of chunks, questions and pools."""
