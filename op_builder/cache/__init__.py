"""The on-disk cache of built binaries."""
