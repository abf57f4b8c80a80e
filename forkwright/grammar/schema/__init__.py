"""JSON Schema, from any draft to what engines mask and what is checked.

`document` reads a schema into one dialect. `logic` multiplies out its combinators into flat `shapes`.
`graph` links those into `forms`, one for each kind of value, which `rewrite` spells as the plain schema that
an engine compiles. `reader` follows generated text through the same forms, and checks what masks cannot.
"""
