"""Error rates and speed of the statistics, measured by driving events through the real fold and judge."""
