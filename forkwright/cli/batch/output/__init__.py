"""The output file, and what a later run needs to resume it."""
