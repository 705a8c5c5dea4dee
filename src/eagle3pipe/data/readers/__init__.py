"""From files and hub datasets to rows. A new file format goes into `files.py`."""
