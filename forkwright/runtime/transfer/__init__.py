"""KV pages that leave an engine and enter one: between replicas, and to and from a disk."""
