"""HTTP: middleware, uploads, responses, and the routes beside prediction."""
