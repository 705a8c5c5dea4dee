"""Hidden states on disk: many samples to a safetensors file, each with a checksum."""
