"""Generates whole assistant turns: optional reasoning, then tool calls or an answer.

`plan` defines the stages that a reply may have, and `constraint` masks them in turn and labels each token
with its stage. `parser` splits the reply by those labels, so masking and parsing always agree on where a part
begins.
"""
