"""What is known about packages, as data: rules made of a condition, an effect and a reason."""
