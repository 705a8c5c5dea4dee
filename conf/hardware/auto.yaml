# Whatever this machine has.
name: auto
