"""One model over several processes. To the engine, all of them are one runner on rank 0."""
