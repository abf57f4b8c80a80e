"""Whole assistant turns: reasoning, then tool calls or an answer.

`plan` decides what a reply may hold, `guide` masks it one stage after another, and `parser` takes apart the
very tokens that the guide has labelled, so that the two can never disagree about where a part begins.
"""
