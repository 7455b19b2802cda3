"""Turning a pretrained transformer into a reader (model/reader.py), and training it to answer."""
