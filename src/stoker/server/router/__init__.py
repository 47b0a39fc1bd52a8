"""`stoker route`: a server whose engine is a hub that hands each request to a worker.

Workers are ordinary servers. They get tokens and give back tokens, so the router keeps every
request's text, parsers and reply, and any worker can go on from where another stopped.
"""
