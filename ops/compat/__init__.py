"""What the builders' `load()` returns, and what other libraries expect of an optimizer."""
