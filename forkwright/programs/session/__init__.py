"""The client's side of a session: its branches, and the results that they wait for."""
