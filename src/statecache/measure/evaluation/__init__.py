"""`eval`: a plan of rows, the runner that measures them, and the files that it writes."""
