"""What the tests share: tiny real packages, a loopback index, and the real command."""
