"""Builds csrc/ with CMake into one abi3 wheel. Everything else is in pyproject.toml."""

from setuptools import setup

setup(cmake_source_dir=".", options={"bdist_wheel": {"py_limited_api": "cp310"}})
