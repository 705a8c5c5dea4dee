"""Writing a draft for a server: the export stage, and copies for vLLM and SGLang."""
