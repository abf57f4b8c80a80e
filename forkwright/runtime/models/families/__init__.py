"""The tuned model families: their table, and how their configs become specs of layers."""
