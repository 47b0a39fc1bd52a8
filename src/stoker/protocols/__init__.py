"""The bodies of requests and replies, with no HTTP, so that the server and batches share them."""
