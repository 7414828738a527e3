"""Building a running model's kernels for the rest of the fleet, behind it.

snapshot   a graph as bytes, in the model's process, and back again on a virtual GPU
spool      the graphs that wait, and the background process that builds them
"""
