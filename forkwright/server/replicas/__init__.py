"""Many engines behind one `Backend`.

The command's process serves HTTP and routes each session to a replica, over that replica's `Link`. In each
replica a `Station` runs the sessions on an ordinary engine. Only `cluster` and `deployment` know of Ray.
"""
