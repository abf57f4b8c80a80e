"""Turns a JSON Schema of any draft into a simpler schema for the grammar engine, plus checks.

`document` normalizes the schema to one draft. `logic` expands its combinators into flat `alternatives`.
`graph` links those into a graph of `forms`, one for each type of value, which `rewrite` serializes as the
schema that an engine compiles. `reader` tracks generated text through the same graph, and checks what masks
cannot enforce.
"""
