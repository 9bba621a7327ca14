"""Wire messages and the node's state machines. Pure: events and the time in, commands out."""
