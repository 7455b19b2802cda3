"""A reader for each kind of file. Each module has `read(stream, text_field)`."""
