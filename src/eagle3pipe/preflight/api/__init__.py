"""Binds one package's imports and calls to another's real signatures, importing neither."""
