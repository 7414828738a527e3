"""Keeps a command on a virtual GPU, which computes nonsense, from files, services and other processes.

`sandbox` starts a command under a `keeper`, a process of ours that answers for all of the command's.
"""
