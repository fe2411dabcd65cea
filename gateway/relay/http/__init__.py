"""The relay's two HTTP ports: the API for clients, and the admin port."""
