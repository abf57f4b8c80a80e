"""Python types and function signatures as JSON Schemas, and JSON back as Python values."""
