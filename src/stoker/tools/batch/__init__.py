"""`stoker batch`: runs a file of requests, and resumes where it was stopped."""
