"""A result as one HTML file, with its charts."""
