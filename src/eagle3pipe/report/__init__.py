"""What a run tells its user: the ranking of drafts, the closing summary and the report page."""
