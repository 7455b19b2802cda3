"""The commands' work, each readable from top to bottom."""
