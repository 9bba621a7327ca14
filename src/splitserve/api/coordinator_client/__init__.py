"""The API's end of its socket to the coordinator. The other end is `coordinator/rpc/server.py`."""
