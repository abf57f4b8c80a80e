"""What the wire APIs share. Nothing here knows any vendor's JSON."""
