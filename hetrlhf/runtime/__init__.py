"""Running a transformer fast: loading, tokens, packing, the cache, start-up checks and sharding."""
