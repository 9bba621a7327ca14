from splitserve.client.admin import set_role as set_role
