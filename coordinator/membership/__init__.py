"""The nodes of a cluster: their revisions, links, roles and cores."""
