"""Turns a row into the arguments of a program."""
