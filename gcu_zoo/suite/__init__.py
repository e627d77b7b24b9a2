"""`gcu-zoo suite`: any activation against its rivals, on small tasks of many kinds."""
