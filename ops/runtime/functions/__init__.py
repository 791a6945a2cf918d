"""What the builders' `load()` returns."""
