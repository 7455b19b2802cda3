"""From folders to chunks of text."""
