"""Guessing tokens ahead, so that a step which is bound by reading the weights yields several.

Guesses go through `runtime.lookahead`, which keeps one only if the model draws it. Nothing here can change
an output, so all of it is economics: which guesses are likely enough to be worth their rows.
"""
