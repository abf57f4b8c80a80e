"""Turns a JSON Schema of any draft into a source for the grammar engine, plus checks.

`document` normalizes the schema to one draft. `logic` expands its combinators into flat `alternatives`.
`graph` links those into a graph of `forms`, one for each type of value. `lark` serializes the graph as a
grammar for llguidance, and `rewrite` as a plain schema for the other engines. `reader` tracks generated text
through the same graph, and checks what masks cannot enforce.
"""
