"""The general path: transformers' own modelling code, run over our pages through its attention interface."""
