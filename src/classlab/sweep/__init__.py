"""Many runs: queueing them, watching them and comparing them."""
