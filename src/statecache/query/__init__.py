"""`query`, `search` and `choose`. Start with query.py."""
