"""The encoder and its heads. Knows nothing of meshes, files or losses."""
