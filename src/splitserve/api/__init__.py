"""HTTP and all text handling. Only token ids pass from here to the rest of the coordinator."""
