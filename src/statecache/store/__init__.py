"""The store on disk: the only part that knows SQL or the store's file names."""
