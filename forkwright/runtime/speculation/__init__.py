"""Speculative decoding: draft tokens let a memory-bound step yield several tokens for a sequence.

`decoding.lookahead` verifies them, so nothing here can change an output. This package only proposes draft
tokens, and decides which are likely enough to be accepted to be worth computing.
"""
