"""From datasets as people have them to the token ids and loss masks that the server would see."""
