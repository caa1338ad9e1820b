"""One module for each package that owns a format. Each runs in a scratch directory."""
