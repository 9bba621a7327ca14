from splitserve.client.admin import split_traffic as split_traffic
