"""Mathematics on arrays. No paths and no printing."""
