"""The routes behind `fw.connect`, and the leases that hold a remote client's sessions."""
