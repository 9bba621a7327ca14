"""What any process of a cluster needs, whatever its job."""
