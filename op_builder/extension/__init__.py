"""Ops that include torch's headers, built as torch extensions."""
