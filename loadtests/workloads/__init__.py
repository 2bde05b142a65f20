"""What to send: the shapes of requests, the files they come from, and their text."""
