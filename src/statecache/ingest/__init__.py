"""`encode`. encode.py is the whole way, from files to stored states."""
