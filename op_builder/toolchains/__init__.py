"""The compilers, and what each can build for."""
