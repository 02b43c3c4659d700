"""Where training starts from, and one step of it. Nothing here needs a cluster."""
