"""`eagle3pipe check-api`: whether one package's imports and calls fit the source of another."""
