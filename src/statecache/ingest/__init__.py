"""`encode`: from files to stored states. Start with encode.py."""
