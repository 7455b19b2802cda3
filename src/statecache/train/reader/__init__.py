"""Turning a pretrained transformer into a reader (model/reader.py), and teaching it to answer."""
