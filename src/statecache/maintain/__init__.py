"""The commands that inspect or maintain a store."""
