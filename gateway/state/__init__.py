"""What outlives a process, and what several processes must agree on. None of it is on the path of a request."""
