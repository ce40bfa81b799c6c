"""Models with an encoder for each modality and one fusion network, which takes any subset."""
