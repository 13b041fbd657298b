package(default_visibility = ["//visibility:public"])

py_library(
    name = "shared_vars",
    srcs = glob(["shared_vars/**/*.py"]),
    data = ["shared_vars/py.typed"],
    imports = ["."],
)

py_binary(
    name = "shared-vars",
    srcs = ["shared_vars/__main__.py"],
    main = "shared_vars/__main__.py",
    deps = [":shared_vars"],
)

py_library(
    name = "examples_common",
    srcs = ["examples/common.py"],
    imports = ["examples"],
    deps = [":shared_vars"],
)

# For example: bazel run //:train_keras_example
[py_binary(
    name = source[len("examples/"):-len(".py")] + "_example",
    srcs = [source],
    main = source,
    deps = [":examples_common"],
) for source in glob(["examples/*.py"], exclude = ["examples/common.py"])]

# The catalogue of models, which the tests share with the benchmarks.
py_library(
    name = "benchmarks",
    srcs = glob(["benchmarks/*.py"]),
    deps = [":shared_vars"],
)

# One target for each folder of tests, such as //:merging_test, one for the files beside them,
# and a small one with which CI checks this file.
SUITES = {
    source.split("/")[1]: ["tests/" + source.split("/")[1]]
    for source in glob(["tests/*/test_*.py"])
}

SUITES.update(
    other = glob(["tests/test_*.py"]),
    smoke = ["tests/test_classes.py"],
)

[py_test(
    name = suite + "_test",
    size = "large",
    srcs = glob(["tests/**/*.py"]),
    args = arguments,
    data = ["README.md", "pyproject.toml"] + glob(["docs/*", "examples/*.py"]),
    main = "tests/bazel_main.py",
    tags = ["quick"] if suite == "smoke" else [],
    deps = [":benchmarks"],
) for suite, arguments in SUITES.items()]
