"""Many engines behind one `Backend`.

The frontend, which is the command's own process, serves HTTP and routes each session to a replica over a
`ReplicaConnection`. In each replica a `ReplicaWorker` runs the sessions on an ordinary engine. Only `cluster`
and `deployment` import Ray.
"""
