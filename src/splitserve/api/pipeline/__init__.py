"""The one path of every generation: a route prepares a request, and `response.py` runs and answers it."""
