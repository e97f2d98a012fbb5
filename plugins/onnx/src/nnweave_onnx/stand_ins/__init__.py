"""A folder for `sys.path`, whose packages take the place of those with the same names."""
