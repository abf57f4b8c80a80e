"""Programs as data: traced from Python on one machine, and replayed on another."""
