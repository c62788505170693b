"""Making an environment what the lock says: choose the target, plan, fetch and build, apply."""
