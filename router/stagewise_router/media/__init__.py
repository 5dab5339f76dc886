"""Takes a request's images from their URLs to their tokens in its prompt."""
