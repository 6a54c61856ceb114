"""Networks, and the classifier that wraps them."""
