"""The client's side of a session: its branches and their pending results."""
