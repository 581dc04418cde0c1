"""Work for a chip: commands, kernels, streams and teams."""
