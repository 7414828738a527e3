"""What the benchmarks measure with: interleaved races, their report, and the contenders."""
