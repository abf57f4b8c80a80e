"""Sessions and generation for the HTTP APIs, independent of any vendor's JSON format."""
