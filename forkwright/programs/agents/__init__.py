"""Tools, and the loop in which a model calls them. Both run where the program does."""
