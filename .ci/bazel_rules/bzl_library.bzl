"""Bazel's built-in Java toolchains declare documentation targets with this."""

def bzl_library(name, **_):
    native.filegroup(name = name)
