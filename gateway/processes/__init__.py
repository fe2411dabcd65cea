"""One gateway as one or many processes: starting, replacing and succeeding them."""
