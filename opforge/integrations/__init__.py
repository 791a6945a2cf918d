"""Adapters for other training libraries. Importing one does not import its library."""
