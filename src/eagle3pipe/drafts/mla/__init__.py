"""The draft of one layer with latent attention (MLA), as DeepSeek and Kimi have it."""
