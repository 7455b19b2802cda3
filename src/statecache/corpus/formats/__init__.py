"""A reader for each kind of file: a function from a stream and `Options` to `Contents`."""
