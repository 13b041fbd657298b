import pytest

from shared_vars import canonicalize_name


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        (None, "Variable"),
        ("foo", "foo"),
        ("foo_1", "foo"),
        ("foo_1234", "foo"),
        ("foo_1/bar_22/baz_333", "foo/bar/baz"),
        ("foo_1_2", "foo_1"),
        ("foo_1/", "foo/"),
        ("foo1", "foo1"),
        ("foo_a", "foo_a"),
        ("foo_1:0", "foo_1:0"),
        ("foo_1_bar", "foo_1_bar"),
        ("foo_1\n", "foo_1\n"),
    ],
)
def test_canonical_name(name, canonical):
    assert canonicalize_name(name) == canonical


def test_a_name_is_a_string():
    with pytest.raises(TypeError, match="string or None"):
        canonicalize_name(3)
