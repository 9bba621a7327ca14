from splitserve.client.admin import drain_node as drain_node
