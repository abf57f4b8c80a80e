"""Reads the rows of a CSV, JSON or JSON Lines file."""
