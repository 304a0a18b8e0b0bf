"""A run at real sites: the server's program, a site's program, and the Flower apps that start them."""
