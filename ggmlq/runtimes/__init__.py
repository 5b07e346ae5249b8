"""The programs that load ggmlq's files: their limits, their tensor order and their layouts."""
