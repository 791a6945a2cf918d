"""What `opforge run` does inside each Python process of a program. Nothing here imports torch before the program."""
