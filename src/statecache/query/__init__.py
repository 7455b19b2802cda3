"""`query`, `search` and `choose`. query.py is the whole way of a question."""
