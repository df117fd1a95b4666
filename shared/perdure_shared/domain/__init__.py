"""The nouns that everything else uses: addresses, principals, usage, and the shapes that are stored."""
