"""What a run tells its owner: the closing summary and the report page."""
