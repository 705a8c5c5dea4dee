"""What the fast training step of every kind of draft is made of."""
