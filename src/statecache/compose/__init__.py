"""Many chunks' states into one: weights, then one sum."""
