"""Train image classifiers fast, with numbers that you can trust."""
