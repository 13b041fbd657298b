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

[py_test(
    name = suite + "_test",
    size = "large",
    srcs = glob(["tests/**/*.py"]),
    args = ["tests/" + suite],
    data = ["pyproject.toml"] + glob(["examples/*.py"]),
    main = "tests/bazel_main.py",
    tags = ["quick"] if suite == "sharing" else [],
    deps = [":shared_vars"],
) for suite in ["sharing", "merging", "strategy", "saved_models", "packing", "multi_worker"]]
