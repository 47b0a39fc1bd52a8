"""The models of a running server.

The supervisor's `Registry` starts engines and decides what is served. It tells each front end's
`Directory`, which answers requests from its own copy and never waits for the supervisor.
"""
