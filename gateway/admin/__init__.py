"""The routes of the admin port."""
