"""A request inside the coordinator, across any number of attempts."""
