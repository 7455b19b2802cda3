"""States to compact arrays and back."""
