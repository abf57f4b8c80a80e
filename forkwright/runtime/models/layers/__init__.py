"""The parts of a decoder layer. Each has a spec, which describes it, and a class that loads and runs it."""
